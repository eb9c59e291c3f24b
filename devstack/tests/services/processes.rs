//! What `/proc` says about processes.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    pub parent: u32,
    pub group: u32,
    pub session: u32,
    /// Tells it from a later process with the same id.
    started: String,
}

impl Process {
    /// `None` if it has ended, reaped or not.
    pub fn find(pid: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<_> = rest.split_whitespace().collect();
        let number = |index: usize| fields[index].parse().ok();
        let parent = number(1)?;
        let group = number(2)?;
        let session = number(3)?;
        let process = Self {
            pid,
            name: name.to_owned(),
            parent,
            group,
            session,
            started: fields[19].to_owned(),
        };
        (fields[0] != "Z").then_some(process)
    }

    pub fn is_alive(&self) -> bool {
        Self::find(self.pid).is_some_and(|now| now.started == self.started)
    }

    /// Does nothing if it has ended.
    pub fn signal(&self, signal: Signal) {
        if self.is_alive() {
            let _ = kill_process(Pid::from_raw(self.pid.cast_signed()).unwrap(), signal);
        }
    }

    /// The TCP addresses it listens on, as the kernel prints them.
    pub fn listeners(&self) -> Vec<String> {
        let files = fs::read_dir(format!("/proc/{}/fd", self.pid))
            .into_iter()
            .flatten()
            .flatten();
        let open: Vec<_> = files
            .filter_map(|file| fs::read_link(file.path()).ok())
            .collect();
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
            .map(|table| fs::read_to_string(table).unwrap_or_default());
        let rows = tables
            .iter()
            .flat_map(|table| table.lines())
            .map(|row| row.split_whitespace().collect::<Vec<_>>());
        rows.filter(|row| row[3] == "0A" && open.contains(&format!("socket:[{}]", row[9]).into()))
            .map(|row| row[1].to_owned())
            .collect()
    }
}

pub fn descendants(root: u32) -> Vec<Process> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let all: Vec<_> = entries
        .filter_map(|entry| Process::find(entry.file_name().to_str()?.parse().ok()?))
        .collect();
    let mut found = Vec::new();
    let mut parents = vec![root];
    while let Some(parent) = parents.pop() {
        for child in all.iter().filter(|process| process.parent == parent) {
            parents.push(child.pid);
            found.push(child.clone());
        }
    }
    found
}
