//! Host folders that a manifest asks for.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use toolbus_sandbox_runner::protocol::{Mount, RunEnd, SetupFailure, Spec};

use crate::harness::*;

crate::tests![
    a_mount_is_writable_only_if_asked,
    a_read_only_mount_stays_so_inside_a_writable_one,
    a_single_file_can_be_mounted,
    a_mount_must_resolve_to_an_allowed_path,
    a_folder_swapped_for_a_link_never_shows_what_is_not_allowed,
    a_mount_that_the_tools_user_cannot_use_is_refused,
    a_path_that_is_not_text_is_refused,
];

fn a_mount_is_writable_only_if_asked() {
    let shared = Folder::new();
    shared.write("in", "hello");
    let spec = shell("cd $SHARED; cat in; cp in out; true");
    assert_eq!(output(&shared.mounted(false, spec.clone())), "hello");
    assert!(!shared.path.join("out").exists());
    output(&shared.mounted(true, spec));
    assert_eq!(
        fs::read_to_string(shared.path.join("out")).unwrap(),
        "hello"
    );
}

fn a_read_only_mount_stays_so_inside_a_writable_one() {
    let shared = Folder::new();
    let mut spec = shell("touch $SHARED/outer && ! touch $SHARED/inner/file");
    spec.mounts.push(Mount {
        path: shared.subfolder("inner"),
        writable: false,
        within: Vec::new(),
    });
    output(&shared.mounted(true, spec));
}

fn a_single_file_can_be_mounted() {
    let shared = Folder::new();
    shared.write("shown", "a");
    shared.write("hidden", "");
    let mut spec = mounting(&shared.path.join("shown"), &[&shared.path]);
    spec.mounts[0].writable = true;
    spec.command = shell(&format!(
        "cd {}; ls; printf b >> shown",
        shared.path.display()
    ))
    .command;
    assert_eq!(output(&spec), "shown\n");
    assert_eq!(fs::read_to_string(shared.path.join("shown")).unwrap(), "ab");
}

fn a_mount_must_resolve_to_an_allowed_path() {
    let runner = runner();
    let host = Folder::new();
    let allowed = host.subfolder("data");
    let sibling = host.subfolder("data-private");
    let inward = allowed.join("inward");
    let outward = allowed.join("outward");
    symlink(host.subfolder("data/real"), &inward).unwrap();
    symlink(&sibling, &outward).unwrap();
    assert_eq!(
        Run::start(&runner, &mounting(&inward, &[&allowed]))
            .report()
            .end,
        RunEnd::Exited(0)
    );

    for (path, allow_paths, expected) in [
        (&*sibling, &[&*allowed][..], "not beneath"),
        (&allowed, &[], "not beneath"),
        (&outward, &[&allowed], "not beneath"),
        (&outward, &[&allowed, &outward], "not beneath"),
        (&sibling.join("absent"), &[&allowed], "not beneath"),
        (&allowed.join("absent"), &[&allowed], "No such file"),
        (
            &allowed.join("../data-private"),
            &[&allowed],
            "without `..`",
        ),
        (Path::new("data"), &[&allowed], "absolute"),
        (Path::new("/"), &[Path::new("/")], "sandbox's own"),
    ] {
        let end = Run::start(&runner, &mounting(path, allow_paths))
            .report()
            .end;
        let RunEnd::NotStarted(SetupFailure::Mount {
            path: named,
            reason,
        }) = end
        else {
            panic!("{path:?}: {end:?}")
        };
        assert!(
            named == path && reason.contains(expected),
            "{named:?}: {reason}"
        );
    }
}

fn a_folder_swapped_for_a_link_never_shows_what_is_not_allowed() {
    let runner = runner();
    let host = Folder::new();
    let allowed = host.subfolder("data");
    let private = host.subfolder("private");
    host.write("private/secret", "");
    let folder = host.subfolder("data/folder");
    let link = allowed.join("link");
    symlink(&private, &link).unwrap();
    let done = AtomicBool::new(false);
    let reports = std::thread::scope(|scope| {
        let runs = scope.spawn(|| {
            [(); 40].map(|()| Run::start(&runner, &mounting(&folder, &[&allowed])).report())
        });
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                renameat_with(CWD, &folder, CWD, &link, RenameFlags::EXCHANGE).unwrap();
            }
        });
        let reports = runs.join();
        done.store(true, Ordering::Relaxed);
        reports.unwrap()
    });
    for report in reports {
        assert!(
            matches!(
                report.end,
                RunEnd::Exited(0) | RunEnd::NotStarted(SetupFailure::Mount { .. })
            ),
            "{report:?}"
        );
        assert_eq!(report.stdout, b"");
    }
}

fn a_mount_that_the_tools_user_cannot_use_is_refused() {
    let shared = Folder::new();
    set_mode(&shared.path, 0o555);
    let end = run(&shared.mounted(true, command(&["true"]))).end;
    assert!(
        matches!(
            &end,
            RunEnd::NotStarted(SetupFailure::Mount { reason, .. })
                if reason.contains("cannot write")
        ),
        "{end:?}"
    );
}

fn a_path_that_is_not_text_is_refused() {
    let mut spec = command(&["true"]);
    spec.files_dir = Some(OsStr::from_bytes(b"/\xff").into());
    assert!(matches!(
        run(&spec).end,
        RunEnd::NotStarted(SetupFailure::Command { .. })
    ));
}

/// Mounts `path` read-only and lists it.
fn mounting(path: &Path, allow_paths: &[&Path]) -> Spec {
    let mut spec = command(&["ls", path.to_str().unwrap()]);
    spec.mounts.push(Mount {
        path: path.into(),
        writable: false,
        within: Vec::new(),
    });
    spec.allow_paths = allow_paths.iter().map(Into::into).collect();
    spec
}
