//! An owner in a process of its own, so that a test can kill it.

use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::{env, mem};

use toolbus_devstack::{Config, Services};

use crate::support::{Clients, config, launcher};

/// Starts the services, prints how to reach them, and ends with its input without dropping them.
pub fn run_if_asked() {
    let args: Vec<_> = env::args().skip(1).collect();
    let [role, dir, remove_on_exit] = args.as_slice() else {
        return;
    };
    if role != "--owner" {
        return;
    }
    let config = Config {
        remove_on_exit: remove_on_exit == "true",
        ..config(Path::new(dir))
    };
    let services = Services::start(config).unwrap();
    services
        .rabbitmqctl(&["add_vhost", "made-by-the-owner"])
        .unwrap();
    println!(
        "{}\n{}",
        services.bin_dir().display(),
        services.urls().postgres
    );
    mem::forget(services);
    io::copy(&mut io::stdin(), &mut io::sink()).unwrap();
    process::exit(0);
}

pub struct Owner(Child);

impl Owner {
    pub fn spawn(dir: &Path, remove_on_exit: bool) -> Self {
        let mut command = Command::new(launcher());
        command
            .arg("--owner")
            .arg(dir)
            .arg(remove_on_exit.to_string());
        Self(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Returns the clients and PostgreSQL's URL.
    pub fn wait_until_ready(&mut self) -> (Clients, String) {
        let mut lines = BufReader::new(self.0.stdout.take().unwrap()).lines();
        let mut next = || lines.next().expect("the owner failed to start").unwrap();
        (Clients(PathBuf::from(next())), next())
    }

    pub fn kill(mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
