use std::fs;
use std::process::Command;

use libtest_mimic::{Failed, Trial};
use toolbus_packages::{Cache, EnvironmentKind, PinnedEnvironment};

use crate::{
    assert_permanent_error, assert_world_readable, install, pin_packages, prefix_from, trials,
    worker,
};

pub fn all() -> Vec<Trial> {
    trials![
        wheels_and_conda_packages_share_a_compiled_prefix,
        a_library_with_another_name_in_conda_must_have_the_locked_version,
        only_named_wheels_are_accepted,
        a_wheel_with_another_hash_is_not_installed,
    ]
    .into()
}

fn wheels_and_conda_packages_share_a_compiled_prefix() -> Result<(), Failed> {
    // `numpy-financial` needs numpy, and `tabulate` has a script.
    let pinned = pin_packages(&[
        "numpy",
        "pip:numpy_financial",
        "pip:Tabulate[widechars] >=0.9, <1",
    ])?;
    let summary = pinned.summary();
    let has = |start: &str| summary.iter().any(|line| line.starts_with(start));
    assert!(
        has("python=3.12.") && has("numpy=") && has("pip:wcwidth==") && !has("pip:numpy=="),
        "{summary:?}"
    );

    let dir = tempfile::Builder::new().prefix("a cache ").tempdir()?;
    let cache = Cache::at(dir.path());
    let prefix = prefix_from(worker(&cache, &pinned).spawn()?);
    assert_world_readable(&prefix);
    let library = prefix.join("lib/python3.12");
    for module in ["json", "site-packages/numpy", "site-packages/tabulate"] {
        assert!(
            library
                .join(module)
                .join("__pycache__/__init__.cpython-312.pyc")
                .exists(),
            "{module}"
        );
    }
    let loads = Command::new(prefix.join("bin/python"))
        .args([
            "-B",
            "-v",
            "-c",
            "import json, numpy, numpy_financial, tabulate",
        ])
        .output()?;
    let log = String::from_utf8_lossy(&loads.stderr);
    assert!(loads.status.success(), "{log}");
    let compiled_late =
        |line: &&str| line.starts_with("# code object from") && line.ends_with(".py");
    assert_eq!(log.lines().find(compiled_late), None);

    let script = prefix.join("bin/tabulate");
    assert!(
        fs::read_to_string(&script)?.contains(&*prefix.join("bin/python3.12").to_string_lossy())
    );
    assert!(
        Command::new(script)
            .arg("--help")
            .env_clear()
            .output()?
            .status
            .success()
    );

    let environment = install(&cache, &pinned)?;
    assert_eq!(
        (environment.kind, &environment.path),
        (EnvironmentKind::Prefix, &prefix)
    );
    assert!(environment.env.contains(&(
        "CONDA_PREFIX".to_owned(),
        prefix.to_string_lossy().into_owned()
    )));
    Ok(())
}

fn a_library_with_another_name_in_conda_must_have_the_locked_version() -> Result<(), Failed> {
    let dir = tempfile::tempdir()?;
    let cache = Cache::at(dir.path());
    let differing = pin_packages(&["msgpack-python=1.1.0", "pip:msgpack==1.0.8"])?;
    assert_permanent_error(install(&cache, &differing), "Add `pip:msgpack==1.1.0`");
    let agreeing = pin_packages(&["msgpack-python=1.1.0", "pip:msgpack==1.1.0"])?;
    assert!(
        install(&cache, &agreeing)?
            .path
            .join("lib/python3.12/site-packages/msgpack")
            .is_dir()
    );
    Ok(())
}

fn only_named_wheels_are_accepted() -> Result<(), Failed> {
    for entry in [
        "pip:",
        "pip:-e .",
        "pip:--index-url=https://example.invalid",
        "pip:six --no-binary :all:",
        "pip:six\n-r other.txt",
        "pip:six==1.16.0\n-r other.txt",
        "pip:six @ https://example.invalid/six.whl",
        "pip:https://example.invalid/six.whl",
        "pip:git+https://example.invalid/six",
        "pip:./six",
        "pip:/six",
        "pip:six-1.16.0.tar.gz",
        "pip:six; python_version > '3' --no-binary six",
        "pip:six; python_version > '3'\nother",
        "pip:six[a b]",
        "pip:six==${HOME}",
        "elsewhere::numpy",
    ] {
        assert_permanent_error(pin_packages(&[entry]), "is not a usable package");
    }
    assert_permanent_error(pin_packages(&[]), "between 1 and");
    assert_permanent_error(pin_packages(&[&"a".repeat(300)]), "too long");
    // This release was published as source only.
    assert_permanent_error(pin_packages(&["pip:docopt==0.6.2"]), "no set of wheels");
    Ok(())
}

fn a_wheel_with_another_hash_is_not_installed() -> Result<(), Failed> {
    let mut json = serde_json::to_value(pin_packages(&["pip:six==1.16.0"])?)?;
    let mut with_wheel = |line: String| {
        json["packages"]["wheels"][0] = line.into();
        serde_json::from_value::<PinnedEnvironment>(json.clone())
    };
    assert!(with_wheel("six==1.16.0".to_owned()).is_err());
    let forged = with_wheel(format!("six==1.16.0 --hash=sha256:{}", "0".repeat(64)))?;
    let error = install(&Cache::per_user(), &forged)
        .err()
        .ok_or("it was installed")?;
    assert!(
        error.message_with_causes().contains("Hash mismatch"),
        "{}",
        error.message_with_causes()
    );
    Ok(())
}
