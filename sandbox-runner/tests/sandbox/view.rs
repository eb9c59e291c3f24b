//! What a tool sees, and what it does not.

use std::fs;
use std::net::TcpListener;

use toolbus_sandbox_runner::protocol::{RunEnd, SetupFailure};

use crate::harness::*;

crate::tests![
    a_tool_starts_in_its_own_files_with_its_context,
    the_environment_is_made_from_nothing,
    only_the_scratch_folders_are_writable_and_they_start_empty,
    the_hosts_files_and_processes_are_absent,
    the_network_is_a_loopback_of_its_own,
    a_tool_has_no_privileges_and_is_not_the_hosts_root,
    calls_that_would_change_the_sandbox_are_refused,
    a_runtime_in_a_private_folder_comes_first_on_the_path,
    python_threads_and_process_pools_work,
    node_works_with_workers_and_children,
    a_command_that_cannot_start_is_not_started,
];

fn a_tool_starts_in_its_own_files_with_its_context() {
    let files = Folder::new();
    files.write(
        "main.sh",
        "#!/bin/sh\npwd; cat \"$TOOLBUS_CONTEXT\"; ! touch new main.sh",
    );
    let mut spec = command(&["./main.sh"]);
    spec.files_dir = Some(files.path.clone());
    spec.context = br#"{"attempt":1}"#.into();
    assert_eq!(output(&spec), "/tool\n{\"attempt\":1}");
    assert!(!files.path.join("new").exists());
}

fn the_environment_is_made_from_nothing() {
    let mut spec = command(&["env"]);
    spec.env = vec![
        ("GIVEN".into(), "a=b".into()),
        ("TMPDIR".into(), "/elsewhere".into()),
    ];
    let output = output(&spec);
    let names: Vec<_> = output
        .lines()
        .map(|line| line.split_once('=').unwrap().0)
        .collect();
    assert_eq!(
        names,
        [
            "GIVEN",
            "HOME",
            "LANG",
            "PATH",
            "TMPDIR",
            "TOOLBUS_CONTEXT",
            "TOOLBUS_OUT"
        ]
    );
    assert!(
        output.contains("GIVEN=a=b\n") && !output.contains("/elsewhere"),
        "{output}"
    );
}

fn only_the_scratch_folders_are_writable_and_they_start_empty() {
    let runner = runner();
    let spec = shell(
        r#"for folder in / /usr /etc /dev /tool /run/tool "$TMPDIR" /tmp /dev/shm; do
               test ! -e "$folder/mine" && touch "$folder/mine" && ls -A "$folder"
           done | sort | uniq -c | tr -d ' '"#,
    );
    for _ in 0..2 {
        assert_eq!(Run::start(&runner, &spec).report().stdout, b"3mine\n");
    }
}

fn the_hosts_files_and_processes_are_absent() {
    let host = Folder::new();
    let script = format!(
        "for path in {} /home /root /sys /var /etc/shadow; do test -e $path && echo $path; done
         cat /proc/1/environ /proc/1/fd/2; echo /proc/[0-9]*; uname -n; ls /proc/$$/fd",
        host.private_parent.path().display()
    );
    assert_eq!(
        output(&shell(&script)),
        "/proc/1 /proc/2\nsandbox\n0\n1\n2\n3\n"
    );
}

fn the_network_is_a_loopback_of_its_own() {
    let on_host = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = on_host.local_addr().unwrap().port();
    let program = format!(
        "import socket
print([name for _, name in socket.if_nameindex() if name == 'lo'],
    open('/proc/net/route').readlines()[1:])
print(socket.socket().connect_ex(('127.0.0.1', {port})) != 0)
own = socket.create_server(('localhost', {port}))
print(socket.socket().connect_ex(('127.0.0.1', {port})))"
    );
    assert_eq!(output(&python(&program)), "['lo'] []\nTrue\n0\n");
    on_host.set_nonblocking(true).unwrap();
    assert!(on_host.accept().is_err());
}

fn a_tool_has_no_privileges_and_is_not_the_hosts_root() {
    let runner = runner();
    let sleeper = Sleeper::new();
    let _run = Run::start(&runner, &shell(&sleeper.command()));
    let tool = sleeper.wait_for_start();
    for set in [
        "CapInh:", "CapPrm:", "CapEff:", "CapBnd:", "CapAmb:", "SigBlk:",
    ] {
        assert_eq!(status_field(tool, set), "0000000000000000", "{set}");
    }
    // The C library keeps two signals above these for itself.
    assert_eq!(
        u64::from_str_radix(&status_field(tool, "SigIgn:"), 16).unwrap() & 0x7fff_ffff,
        0
    );
    assert_eq!(status_field(tool, "NoNewPrivs:"), "1");
    assert!(status_field(tool, "Uid:").split('\t').all(|uid| uid != "0"));
    if rustix::process::geteuid().is_root() {
        assert_eq!(status_field(tool, "Gid:"), "65534\t65534\t65534\t65534");
        assert_eq!(status_field(tool, "Groups:"), "");
    }
}

fn calls_that_would_change_the_sandbox_are_refused() {
    // Without the filter, each of these succeeds or fails in another way.
    let calls = [
        (libc::SYS_unshare, 0, libc::EPERM),
        (
            libc::SYS_clone,
            libc::CLONE_NEWUSER | libc::CLONE_FS,
            libc::EPERM,
        ),
        (libc::SYS_clone3, 0, libc::ENOSYS),
        (libc::SYS_keyctl, -1, libc::EPERM),
        (libc::SYS_io_uring_setup, 0, libc::EPERM),
        (libc::SYS_clock_settime, -1, libc::EPERM),
        (libc::SYS_socket, 255, libc::EPERM),
    ];
    let mut program = "import ctypes\nlibc = ctypes.CDLL(None, use_errno=True)\n".to_owned();
    for (call, argument, errno) in calls {
        program += &format!(
            "assert libc.syscall({call}, {argument}, 0, 0) < 0 and ctypes.get_errno() == \
             {errno}, {call}\n"
        );
    }
    output(&python(&program));
}

fn a_runtime_in_a_private_folder_comes_first_on_the_path() {
    let runtime = Folder::new();
    runtime.subfolder("bin");
    runtime.write(
        "bin/env",
        "#!/bin/sh\necho \"$0\"; ls -A \"$TMPDIR\"; ! touch \"$0\"",
    );
    fs::write(runtime.private_parent.path().join("neighbour"), "").unwrap();
    let mut spec = command(&["env"]);
    spec.runtime_dirs.push(runtime.path.clone());
    assert_eq!(
        output(&spec),
        format!("{}/bin/env\n", runtime.path.display())
    );
    spec.command = vec![
        "ls".into(),
        runtime.private_parent.path().to_str().unwrap().into(),
    ];
    assert_eq!(output(&spec), "shared\n");
}

fn python_threads_and_process_pools_work() {
    let program = "import concurrent.futures as futures, getpass, multiprocessing, os, tempfile
with futures.ThreadPoolExecutor(4) as threads: print(sum(threads.map(abs, range(-4, 0))))
for method in 'fork', 'spawn':
    with multiprocessing.get_context(method).Pool(2) as pool:
        print(sum(pool.map(abs, range(-4, 0))))
print(getpass.getuser(), tempfile.gettempdir() == os.environ['TMPDIR'])";
    assert_eq!(output(&python(program)), "10\n10\n10\ntool True\n");
}

fn node_works_with_workers_and_children() {
    // WebAssembly reserves gigabytes of addresses, which a limit on real memory does not count.
    let program = "new WebAssembly.Memory({initial: 1});
        const said = require('child_process').execSync('echo child | tr a-z A-Z').toString().trim();
        new (require('worker_threads').Worker)('', {eval: true})
            .on('exit', code => console.log(said, code));";
    assert_eq!(
        output(&crate::harness::interpreted(&["node", "-e", program])),
        "CHILD 0\n"
    );
}

fn a_command_that_cannot_start_is_not_started() {
    let runner = runner();
    let huge = "x".repeat(3 << 20);
    for (words, expected) in [
        (&[][..], "empty"),
        (&["no-such-program"], "no program `no-such-program`"),
        (&["./absent"], "not in the sandbox"),
        (&["/etc/passwd"], "ermission denied"),
        (&["echo", "a\0b"], "nul byte"),
        (&["echo", &huge], "too long"),
    ] {
        let end = Run::start(&runner, &command(words)).report().end;
        assert!(
            matches!(
                &end,
                RunEnd::NotStarted(SetupFailure::Command { reason })
                    if reason.contains(expected)
            ),
            "{end:?}"
        );
    }
}
