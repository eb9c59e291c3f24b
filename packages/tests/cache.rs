//! Tests against the real channel. This executable is also the installer that they start and kill.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use libtest_mimic::{Arguments, Failed, Trial};
use toolbus_packages::{Cache, Error, Lock, Progress};

const PYTHON: [&str; 2] = ["python=3.12", "pika"];

fn main() {
    if env::args().nth(1).is_some_and(|role| role == "--installer") {
        return println!("{}", block_on(Cache::per_user().ensure(&PYTHON, Progress::Silent)).unwrap().display());
    }
    let trials = vec![
        Trial::test("a_killed_install_is_redone_once_and_then_needs_no_network", a_killed_install_is_redone),
        Trial::test("only_what_conda_forge_has_is_accepted", only_what_conda_forge_has_is_accepted),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

fn a_killed_install_is_redone() -> Result<(), Failed> {
    let dir = tempfile::Builder::new().prefix("a cache ").tempdir()?;
    let mut victim = installer(dir.path()).spawn()?;
    let deadline = Instant::now() + Duration::from_secs(600);
    while !has_begun_linking(dir.path()) {
        assert!(Instant::now() < deadline && victim.try_wait()?.is_none(), "the install never got under way");
        thread::sleep(Duration::from_millis(5));
    }
    victim.kill()?;
    victim.wait()?;

    let rivals = [installer(dir.path()).spawn()?, installer(dir.path()).spawn()?];
    let [prefix, same_prefix] = rivals.map(prefix_from);
    assert_eq!(prefix, same_prefix);
    let check = "import pika, ssl, sys; assert sys.version_info[:2] == (3, 12)";
    assert!(Command::new(prefix.join("bin/python")).args(["-c", check]).status()?.success());

    let silent_proxy = TcpListener::bind("127.0.0.1:0")?;
    let mut offline = installer(dir.path());
    offline.env("HTTPS_PROXY", format!("http://{}", silent_proxy.local_addr()?));
    assert_eq!(prefix_from(offline.env_remove("NO_PROXY").env_remove("no_proxy").spawn()?), prefix);
    Ok(())
}

fn only_what_conda_forge_has_is_accepted() -> Result<(), Failed> {
    let cache = Cache::per_user();
    for spec in ["elsewhere::python", "https://example.invalid/noarch/pika-1.0-0.conda", "python >=>"] {
        assert!(matches!(block_on(cache.resolve(&[spec])), Err(Error::BadSpec { .. })), "{spec}");
    }
    assert!(matches!(block_on(cache.resolve(&["tzdata<1"])), Err(Error::Unsatisfiable(_))));

    let json = serde_json::to_string(&block_on(cache.pin(&["python=3.12"]))?)?;
    let lock: Lock = serde_json::from_str(&json)?;
    assert!(lock.version_of("python").is_some_and(|version| version.starts_with("3.12.")));
    assert!(block_on(cache.install(&lock, Progress::Bar))?.join("bin/python").exists());
    assert!(serde_json::from_str::<Lock>(&json.replace("/conda-forge/", "/elsewhere/")).is_err());
    Ok(())
}

fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(future)
}

fn installer(cache: &Path) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg("--installer").env("TOOLBUS_CACHE_DIR", cache).stdout(Stdio::piped());
    command
}

fn prefix_from(installer: Child) -> PathBuf {
    let output = installer.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

fn has_begun_linking(cache: &Path) -> bool {
    fs::read_dir(cache.join("prefixes")).into_iter().flatten().flatten().any(|entry| entry.path().join("lib").exists())
}
