use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use toolbus_devstack::{Cache, Config, Progress, Services};

/// Long enough for a first download on a slow link.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(600);

pub fn launcher() -> PathBuf {
    env::current_exe().unwrap()
}

pub fn config(dir: &Path) -> Config {
    Config {
        dir: dir.to_owned(),
        launcher: launcher(),
        cache: Cache::per_user(),
        progress: Progress::Silent,
        remove_on_exit: false,
        restart_on_crash: false,
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The services' own command-line clients.
pub struct Clients(pub PathBuf);

impl Clients {
    pub fn of(services: &Services) -> Self {
        Self(services.bin_dir())
    }

    pub fn sql(&self, url: &str, statement: &str) -> Result<String, String> {
        output(Command::new(self.0.join("psql")).args(["-XAtqw", "-c", statement, url]))
    }

    pub fn redis(&self, url: &str, command: &[&str]) -> Result<String, String> {
        // Unlike client libraries, `redis-cli` takes an empty user name literally.
        let url = url.replace("//:", "//default:");
        output(
            Command::new(self.0.join("redis-cli"))
                .args(["-e", "-u", &url])
                .args(command),
        )
    }
}

fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(text(&output.stderr))
    }
}
