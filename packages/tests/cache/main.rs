//! Tests against the real channel and index, and against images and registries that they set up
//! themselves. This executable is also the installer that they start and kill.

mod archives;
mod eviction;
mod images;
mod protocol;
#[cfg(feature = "system-tests")]
mod registry;
mod wheels;

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use libtest_mimic::{Arguments, Failed, Trial};
use toolbus_packages::{
    Cache, DialRule, Environment, EnvironmentSpec, Error, Lockfile, PinnedEnvironment, Progress,
};
use walkdir::WalkDir;

const PYTHON: [&str; 2] = ["python=3.12", "pika"];

macro_rules! trials {
    ($($test:path),* $(,)?) => { [$(libtest_mimic::Trial::test(stringify!($test), $test)),*] };
}
use trials;

fn main() {
    match env::args()
        .skip(1)
        .collect::<Vec<_>>()
        .iter()
        .map(String::as_str)
        .collect::<Vec<_>>()[..]
    {
        ["--installer"] => {
            return println!(
                "{}",
                block_on(Cache::per_user().ensure(&PYTHON, Progress::Silent))
                    .unwrap()
                    .display()
            );
        }
        ["--worker", pinned] => {
            let pinned = serde_json::from_slice(&fs::read(pinned).unwrap()).unwrap();
            return println!(
                "{}",
                install(&Cache::per_user(), &pinned).unwrap().path.display()
            );
        }
        _ => {}
    }
    let mut trials = vec![
        Trial::test(
            "a_killed_install_is_redone_once_and_then_needs_no_network",
            a_killed_install_is_redone,
        ),
        Trial::test(
            "only_what_conda_forge_has_is_accepted",
            only_what_conda_forge_has_is_accepted,
        ),
    ];
    trials.extend(
        [
            wheels::all(),
            eviction::all(),
            archives::all(),
            protocol::all(),
        ]
        .into_iter()
        .flatten(),
    );
    #[cfg(feature = "system-tests")]
    trials.extend(registry::all());
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

fn a_killed_install_is_redone() -> Result<(), Failed> {
    let dir = tempfile::Builder::new().prefix("a cache ").tempdir()?;
    let mut victim = installer(dir.path()).spawn()?;
    let deadline = Instant::now() + Duration::from_secs(600);
    while !has_begun_linking(dir.path()) {
        assert!(
            Instant::now() < deadline && victim.try_wait()?.is_none(),
            "the install never got under way"
        );
        thread::sleep(Duration::from_millis(5));
    }
    victim.kill()?;
    victim.wait()?;

    let rivals = [
        installer(dir.path()).spawn()?,
        installer(dir.path()).spawn()?,
    ];
    let [prefix, same_prefix] = rivals.map(prefix_from);
    assert_eq!(prefix, same_prefix);
    let check = "import pika, ssl, sys; assert sys.version_info[:2] == (3, 12)";
    assert!(
        Command::new(prefix.join("bin/python"))
            .args(["-c", check])
            .status()?
            .success()
    );

    let silent_proxy = TcpListener::bind("127.0.0.1:0")?;
    let mut offline = installer(dir.path());
    offline.env(
        "HTTPS_PROXY",
        format!("http://{}", silent_proxy.local_addr()?),
    );
    assert_eq!(
        prefix_from(
            offline
                .env_remove("NO_PROXY")
                .env_remove("no_proxy")
                .spawn()?
        ),
        prefix
    );
    Ok(())
}

fn only_what_conda_forge_has_is_accepted() -> Result<(), Failed> {
    let cache = Cache::per_user();
    for spec in [
        "elsewhere::python",
        "https://example.invalid/noarch/pika-1.0-0.conda",
        "python >=>",
    ] {
        assert!(
            matches!(block_on(cache.resolve(&[spec])), Err(Error::BadSpec { .. })),
            "{spec}"
        );
    }
    assert!(matches!(
        block_on(cache.resolve(&["tzdata<1"])),
        Err(Error::Unsatisfiable(_))
    ));

    let json = serde_json::to_string(&block_on(cache.pin(&["python=3.12"]))?)?;
    let lock: Lockfile = serde_json::from_str(&json)?;
    assert!(
        lock.version_of("python")
            .is_some_and(|version| version.starts_with("3.12."))
    );
    assert!(
        block_on(cache.install(&lock, Progress::Bar))?
            .join("bin/python")
            .exists()
    );
    assert!(
        serde_json::from_str::<Lockfile>(&json.replace("/conda-forge/", "/elsewhere/")).is_err()
    );
    Ok(())
}

fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(future)
}

fn installer(cache: &Path) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .arg("--installer")
        .env("TOOLBUS_CACHE_DIR", cache)
        .stdout(Stdio::piped());
    command
}

fn prefix_from(installer: Child) -> PathBuf {
    let output = installer.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

fn has_begun_linking(cache: &Path) -> bool {
    fs::read_dir(cache.join("prefixes"))
        .into_iter()
        .flatten()
        .flatten()
        .any(|entry| entry.path().join("lib").exists())
}

fn loopback_only() -> DialRule {
    Arc::new(|_, address| address.ip().is_loopback())
}

/// Also checks that the result survives the database.
fn pin(cache: &Cache, wanted: EnvironmentSpec) -> Result<PinnedEnvironment, Error> {
    let pinned = block_on(cache.pin_environment(wanted, &loopback_only()))?;
    let stored: PinnedEnvironment =
        serde_json::from_value(serde_json::to_value(&pinned).unwrap()).unwrap();
    assert_eq!((&stored, stored.id()), (&pinned, pinned.id()));
    Ok(stored)
}

fn pin_packages(entries: &[&str]) -> Result<PinnedEnvironment, Error> {
    pin(
        &Cache::per_user(),
        EnvironmentSpec::Packages(
            &entries
                .iter()
                .map(|&entry| entry.to_owned())
                .collect::<Vec<_>>(),
        ),
    )
}

fn install(cache: &Cache, pinned: &PinnedEnvironment) -> Result<Environment, Error> {
    block_on(cache.ensure_environment(pinned, &loopback_only()))
}

/// A process that installs `pinned` and prints where, under a umask that shares nothing.
fn worker(cache: &Cache, pinned: &PinnedEnvironment) -> Command {
    let file = cache.path().join(pinned.id()).with_extension("json");
    if !file.exists() {
        fs::create_dir_all(cache.path()).unwrap();
        fs::write(&file, serde_json::to_vec(pinned).unwrap()).unwrap();
    }
    let mut command = Command::new("sh");
    command
        .args(["-c", r#"umask 077; exec "$0" --worker "$1""#])
        .arg(env::current_exe().unwrap())
        .arg(file);
    command
        .env("TOOLBUS_CACHE_DIR", cache.path())
        .stdout(Stdio::piped());
    command
}

fn assert_world_readable(root: &Path) {
    for entry in WalkDir::new(root)
        .into_iter()
        .map(Result::unwrap)
        .filter(|entry| !entry.path_is_symlink())
    {
        let mode = entry.metadata().unwrap().permissions().mode() & 0o7777;
        assert!(
            mode == 0o755 || mode == 0o644 && entry.file_type().is_file(),
            "{mode:o} {:?}",
            entry.path()
        );
    }
}

#[track_caller]
fn assert_permanent_error<T>(outcome: Result<T, Error>, words: &str) {
    let Err(error) = outcome else {
        panic!("accepted, and not refused with `{words}`")
    };
    assert!(
        !error.is_transient() && !error.is_denied() && error.message_with_causes().contains(words),
        "{}",
        error.message_with_causes()
    );
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(600);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}
