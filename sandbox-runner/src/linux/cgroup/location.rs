//! Finds the folders of this process's own cgroup. It only parses text, and does no I/O.

use std::path::{Component, Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Version {
    V1,
    V2,
}

/// A cgroup's folder for each controller. In version 2 all three are the same.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CgroupPaths {
    pub(super) version: Version,
    pub(super) memory: PathBuf,
    pub(super) pids: PathBuf,
    pub(super) cpu: PathBuf,
}

impl CgroupPaths {
    /// Parses the contents of `/proc/self/cgroup` and `/proc/self/mountinfo`. Version 1 is tried
    /// first, because a controller that is bound to it is absent from version 2.
    pub(super) fn find(membership: &str, mounts: &str) -> Option<Self> {
        let folder = |controller| folder_of(controller, membership, mounts);
        match (
            folder(Some("memory")),
            folder(Some("pids")),
            folder(Some("cpu")),
        ) {
            (Some(memory), Some(pids), Some(cpu)) => Some(Self {
                version: Version::V1,
                memory,
                pids,
                cpu,
            }),
            _ => folder(None).map(Self::unified),
        }
    }

    pub(super) fn unified(folder: PathBuf) -> Self {
        Self {
            version: Version::V2,
            memory: folder.clone(),
            pids: folder.clone(),
            cpu: folder,
        }
    }

    pub(super) fn child(&self, name: &str) -> Self {
        let Self {
            version,
            memory,
            pids,
            cpu,
        } = self;
        Self {
            version: *version,
            memory: memory.join(name),
            pids: pids.join(name),
            cpu: cpu.join(name),
        }
    }

    /// Yields each distinct folder once.
    pub(super) fn folders(&self) -> impl Iterator<Item = &Path> {
        let all = [self.memory.as_path(), &self.pids, &self.cpu];
        (0..all.len())
            .filter(move |&index| !all[..index].contains(&all[index]))
            .map(move |index| all[index])
    }
}

/// Returns the folder of this process's cgroup for one controller. `controller` is `None` for
/// version 2.
fn folder_of(controller: Option<&str>, membership: &str, mounts: &str) -> Option<PathBuf> {
    let lists = |list: &str, wanted: &str| list.split(',').any(|name| name == wanted);
    let own = membership.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        lists(controllers, controller.unwrap_or("")).then_some(Path::new(path))
    })?;
    mounts.lines().find_map(|line| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let matches = match controller {
            Some(name) => {
                filesystem.starts_with("cgroup ") && lists(filesystem.rsplit(' ').next()?, name)
            }
            None => filesystem.starts_with("cgroup2 "),
        };
        let mut fields = mount.split(' ').skip(3);
        let root = fields.next()?;
        let mount_point = fields.next()?;
        let beneath = own.strip_prefix(root).ok()?;
        let inside = beneath
            .components()
            .all(|part| part != Component::ParentDir);
        (matches && inside).then(|| Path::new(mount_point).join(beneath))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIFIED: &str =
        "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate";

    #[test]
    fn version_2_is_one_folder() {
        let paths = CgroupPaths::find("0::/system.slice/toolbus.service\n", UNIFIED).unwrap();
        assert_eq!(
            paths.folders().collect::<Vec<_>>(),
            ["/sys/fs/cgroup/system.slice/toolbus.service"]
        );
    }

    #[test]
    fn a_cgroup_outside_what_is_mounted_has_no_folder() {
        assert_eq!(CgroupPaths::find("0::/../other\n", UNIFIED), None);
    }

    #[test]
    fn version_1_wins_on_a_hybrid_host_and_may_be_mounted_from_beneath_its_root() {
        let membership = "4:memory:/box/a\n3:cpuset:/\n2:cpu,cpuacct:/box\n1:pids:/box\n0::/\n";
        let mounts = "1 0 0:1 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n\
                      2 0 0:2 /box /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
                      3 0 0:3 /box /cg/memory rw - cgroup cgroup rw,memory\n\
                      4 0 0:4 / /cg/pids rw - cgroup cgroup rw,pids\n\
                      5 0 0:5 / /cg/unified rw - cgroup2 cgroup2 rw\n";
        let paths = CgroupPaths::find(membership, mounts).unwrap();
        assert_eq!(paths.version, Version::V1);
        assert_eq!(
            paths.folders().collect::<Vec<_>>(),
            ["/cg/memory/a", "/cg/pids/box", "/cg/cpu"].map(Path::new)
        );
    }
}
