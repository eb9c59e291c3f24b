use std::time::{Duration, SystemTime};
use std::{fs, thread};

use libtest_mimic::{Failed, Trial};
use toolbus_packages::{Cache, EnvironmentSpec, Progress};

use crate::images::{Item, docker_archive, tar};
use crate::{block_on, install, pin, pin_packages, trials};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub fn all() -> Vec<Trial> {
    trials![
        eviction_spares_what_is_held_recent_or_not_a_tools,
        eviction_never_takes_files_from_a_holder
    ]
    .into()
}

fn eviction_spares_what_is_held_recent_or_not_a_tools() -> Result<(), Failed> {
    let dir = tempfile::tempdir()?;
    let cache = Cache::at(dir.path());
    let evict = |unused_for| block_on(cache.evict(unused_for));
    let is_unpacked = |name: &str| {
        let mut packages = fs::read_dir(dir.path().join("packages")).unwrap();
        packages.any(|entry| {
            entry
                .unwrap()
                .file_name()
                .to_string_lossy()
                .starts_with(name)
        })
    };
    assert_eq!(evict(Duration::ZERO)?, 0);

    let service = block_on(cache.install(
        &block_on(Cache::per_user().pin(&["tzdata"]))?,
        Progress::Silent,
    ))?;
    let pinned = pin_packages(&["tzdata", "ca-certificates"])?;
    let environment = install(&cache, &pinned)?;
    let path = environment.path.clone();
    let backdate =
        || fs::File::open(path.with_file_name("held"))?.set_modified(SystemTime::now() - 2 * DAY);
    assert_eq!(evict(Duration::ZERO)?, 0);
    assert!(path.join("ssl/cacert.pem").exists() && is_unpacked("ca-certificates"));

    backdate()?;
    drop(environment);
    assert_eq!(evict(DAY)?, 0, "it was in use a moment ago");
    backdate()?;
    assert_eq!(evict(DAY)?, 1);
    assert!(!path.parent().unwrap().exists());

    assert_eq!(evict(Duration::ZERO)?, 0);
    assert!(is_unpacked("tzdata") && !is_unpacked("ca-certificates"));
    assert!(fs::read(service.join("share/zoneinfo/UTC"))?.starts_with(b"TZif"));
    assert!(
        install(&cache, &pinned)?
            .path
            .join("ssl/cacert.pem")
            .exists()
    );
    Ok(())
}

fn eviction_never_takes_files_from_a_holder() -> Result<(), Failed> {
    let dir = tempfile::tempdir()?;
    let cache = Cache::at(dir.path().join("cache"));
    let archive = dir.path().join("image.tar");
    fs::write(
        &archive,
        docker_archive(&[tar(&[Item::File("a", b"1"), Item::File("b/c", b"2")])]),
    )?;
    let pinned = pin(&cache, EnvironmentSpec::ImageArchive(&archive))?;
    let use_often = || {
        for _ in 0..30 {
            let environment = install(&cache, &pinned).unwrap();
            assert_eq!(
                ["a", "b/c"].map(|name| fs::read(environment.path.join(name)).unwrap()),
                [b"1", b"2"]
            );
        }
    };
    thread::scope(|scope| {
        let users = [scope.spawn(use_often), scope.spawn(use_often)];
        while !users.iter().all(|user| user.is_finished()) {
            block_on(cache.evict(Duration::ZERO)).unwrap();
        }
    });
    Ok(())
}
