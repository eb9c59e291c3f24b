use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use tempfile::TempDir;
use toolbus_packages::{Cache, Progress};
use toolbus_sandbox_runner::protocol::{Control, Mount, Report, RunEnd, Spec, Tier};
use toolbus_sandbox_runner::{RunSockets, Runner};

/// Longer than anything takes on a busy machine. Only a failing test waits this long.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);
pub const MIB: u64 = 1 << 20;
/// The path of this test binary, in a form that works for a user who cannot reach the build folder.
pub const THIS_BINARY: &str = "/proc/self/exe";

pub fn runner() -> Runner {
    Runner::start(Path::new(THIS_BINARY)).unwrap()
}

pub fn runner_without_user_namespaces() -> Runner {
    // The filter refuses user namespaces as Docker's default profile does. It binds only this
    // thread, and what this thread starts.
    let start_filtered = || {
        let flag = libc::CLONE_NEWUSER as u64;
        let new_user = SeccompCondition::new(
            0,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::MaskedEq(flag),
            flag,
        )
        .unwrap();
        for (call, rules, errno) in [
            (
                libc::SYS_clone,
                vec![SeccompRule::new(vec![new_user]).unwrap()],
                libc::EPERM,
            ),
            (libc::SYS_clone3, vec![], libc::ENOSYS),
        ] {
            let refuse = SeccompAction::Errno(errno as u32);
            let arch = std::env::consts::ARCH.try_into().unwrap();
            let filter =
                SeccompFilter::new([(call, rules)].into(), SeccompAction::Allow, refuse, arch);
            seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        }
        runner()
    };
    std::thread::spawn(start_filtered).join().unwrap()
}

pub fn command(words: &[&str]) -> Spec {
    Spec::new(
        Tier::Namespaces,
        words.iter().map(|&word| word.into()).collect(),
        TEST_TIMEOUT,
    )
}

pub fn shell(script: &str) -> Spec {
    command(&["sh", "-c", script])
}

pub fn python(program: &str) -> Spec {
    interpreted(&["python3", "-c", program])
}

/// Names a copy of [`INTERPRETERS`], for a user who cannot reach the cache.
pub const INTERPRETERS_VARIABLE: &str = "SANDBOX_TEST_INTERPRETERS";

/// A Python and a Node that the tests install themselves.
pub static INTERPRETERS: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os(INTERPRETERS_VARIABLE)
        .map(PathBuf::from)
        .unwrap_or_else(|| {
            let runtime = tokio::runtime::Runtime::new().unwrap();
            let cache = Cache::per_user();
            runtime
                .block_on(cache.ensure(
                    &["python=3.12", "numpy", "nodejs=22", "curl"],
                    Progress::Silent,
                ))
                .unwrap()
        })
});

/// [`INTERPRETERS`] where any user can reach them by their path.
pub struct Interpreters {
    pub path: PathBuf,
    _copy: Option<Folder>,
}

impl Interpreters {
    pub fn reachable() -> Self {
        if !rustix::process::geteuid().is_root() {
            return Self {
                path: INTERPRETERS.clone(),
                _copy: None,
            };
        }
        let folder = Folder::reachable();
        let copy = |how| {
            Command::new("cp")
                .args([how, "-T"])
                .arg(&*INTERPRETERS)
                .arg(&folder.path)
                .output()
                .unwrap()
                .status
                .success()
        };
        assert!(copy("-al") || copy("-a"));
        set_mode(&folder.path, 0o755);
        Self {
            path: folder.path.clone(),
            _copy: Some(folder),
        }
    }
}

pub fn interpreted(words: &[&str]) -> Spec {
    let runtime_dirs = vec![INTERPRETERS.clone()];
    Spec {
        runtime_dirs,
        ..command(words)
    }
}

pub struct Run {
    pub socket: UnixStream,
    pub channel: UnixStream,
}

impl Run {
    pub fn start(runner: &Runner, spec: &Spec) -> Self {
        Self::with_sockets(runner.open(&spec.tier, &[]).unwrap(), spec)
    }

    pub fn with_sockets(
        RunSockets {
            mut socket,
            channel,
        }: RunSockets,
        spec: &Spec,
    ) -> Self {
        socket.set_read_timeout(Some(TEST_TIMEOUT * 2)).unwrap();
        socket.write_all(&spec.encode()).unwrap();
        Self { socket, channel }
    }

    pub fn wait_for_channel_output(&mut self) {
        if self.channel.read(&mut [0]).unwrap() == 0 {
            let report = Report::decode(&self.read_raw_report()).unwrap();
            panic!(
                "{:?} {}",
                report.end,
                String::from_utf8_lossy(&report.stderr_tail)
            );
        }
    }

    pub fn send(&mut self, control: Control) {
        self.socket.write_all(&control.encode()).unwrap();
    }

    pub fn read_raw_report(&mut self) -> Vec<u8> {
        let mut answer = Vec::new();
        self.socket.read_to_end(&mut answer).unwrap();
        answer
    }

    pub fn report(mut self) -> Report {
        Report::decode(&self.read_raw_report()).unwrap()
    }
}

pub fn run(spec: &Spec) -> Report {
    Run::start(&runner(), spec).report()
}

/// Returns the output of a run that must succeed.
#[track_caller]
pub fn output(spec: &Spec) -> String {
    let report = run(spec);
    assert_eq!(
        report.end,
        RunEnd::Exited(0),
        "{}",
        String::from_utf8_lossy(&report.stderr_tail)
    );
    String::from_utf8(report.stdout).unwrap()
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// A folder that any tool's user may write to, inside one that only the worker's user may enter.
pub struct Folder {
    pub path: PathBuf,
    pub private_parent: TempDir,
}

impl Folder {
    pub fn new() -> Self {
        let private_parent = TempDir::new().unwrap();
        set_mode(private_parent.path(), 0o700);
        let path = private_parent.path().join("shared");
        fs::create_dir(&path).unwrap();
        set_mode(&path, 0o777);
        Self {
            path,
            private_parent,
        }
    }

    /// Creates a folder that any user can reach, so that only a sandbox keeps a tool from it.
    pub fn reachable() -> Self {
        let folder = Self::new();
        set_mode(folder.private_parent.path(), 0o755);
        folder
    }

    /// Writes through another process, because a file that is open here while another test forks
    /// could not be executed ("text file busy").
    pub fn write(&self, name: &str, contents: &str) {
        let mut writer = Command::new("sh");
        writer
            .args(["-c", r#"printf %s "$0" > "$1""#, contents])
            .arg(self.path.join(name));
        assert!(writer.status().unwrap().success());
        set_mode(&self.path.join(name), 0o777);
    }

    pub fn subfolder(&self, name: &str) -> PathBuf {
        let path = self.path.join(name);
        fs::create_dir(&path).unwrap();
        set_mode(&path, 0o777);
        path
    }

    /// Mounts the folder, and names it in `$SHARED`.
    pub fn mounted(&self, writable: bool, mut spec: Spec) -> Spec {
        spec.env
            .push(("SHARED".into(), self.path.to_str().unwrap().into()));
        spec.allow_paths.push(self.path.clone());
        spec.mounts.push(Mount {
            path: self.path.clone(),
            writable,
            within: Vec::new(),
        });
        spec
    }
}

/// A `sleep` that outlasts any test. Its unique argument tells it apart from every other process on
/// the host.
pub struct Sleeper(String);

impl Sleeper {
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self(format!(
            "600.{:07}{:04}",
            std::process::id(),
            NEXT.fetch_add(1, Ordering::Relaxed)
        ))
    }

    pub fn command(&self) -> String {
        format!("sleep {}", self.0)
    }

    pub fn pids(&self) -> Vec<i32> {
        let line = format!("sleep\0{}\0", self.0);
        all_pids()
            .filter(|pid| proc_file(*pid, "cmdline") == line)
            .collect()
    }

    pub fn wait_for_start(&self) -> i32 {
        wait_until("the tool is asleep", || !self.pids().is_empty());
        self.pids()[0]
    }

    pub fn is_gone(&self) -> bool {
        self.pids().is_empty()
    }
}

pub fn all_pids() -> impl Iterator<Item = i32> {
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Reads a file of a process in `/proc`. The result is empty once the process is gone.
pub fn proc_file(pid: i32, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default())
        .into_owned()
}

pub fn status_field(pid: i32, key: &str) -> String {
    proc_file(pid, "status")
        .lines()
        .find_map(|line| line.strip_prefix(key))
        .unwrap_or_default()
        .trim()
        .into()
}

pub fn parent_of(pid: i32) -> i32 {
    status_field(pid, "PPid:").parse().unwrap()
}
