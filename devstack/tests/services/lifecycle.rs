use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use toolbus_devstack::{Config, Error, ExtraRedis, Service, Services};

use crate::owner::Owner;
use crate::processes::{Process, descendants};
use crate::support::{Clients, config, eventually};

fn listens(port: u16) -> bool {
    TcpStream::connect(("127.0.0.1", port)).is_ok()
}

pub fn services_come_back_from_kills_and_crashes_with_their_data() {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent
        .path()
        .join("it's a long, naïve name ".repeat(8))
        .join("dev");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let config = Config {
        restart_on_crash: true,
        ..config(&dir)
    };
    let services = runtime
        .block_on(async { Services::start(config.clone()) })
        .unwrap();
    let urls = services.urls().clone();
    let clients = Clients::of(&services);
    let sql = |statement| clients.sql(&urls.postgres, statement);

    assert!(matches!(
        Services::start(config.clone()),
        Err(Error::InUse { .. })
    ));
    assert_eq!(
        fs::metadata(dir.join("services/settings.json"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    assert_eq!(
        sql("SELECT current_setting('max_connections'), current_setting('fsync')").unwrap(),
        "400|on"
    );
    assert!(
        clients
            .sql(
                &urls.postgres.replacen("toolbus:", "toolbus:wrong", 1),
                "SELECT 1"
            )
            .is_err()
    );
    sql("CREATE DATABASE another").unwrap();
    sql("CREATE EXTENSION vector; CREATE TABLE kept AS SELECT '[1,2]'::vector").unwrap();
    clients.redis(&urls.redis, &["SET", "kept", "yes"]).unwrap();
    let amqp_password = urls.amqp.split([':', '@']).nth(2).unwrap();
    services.flush_queue_names().unwrap();

    for service in Service::ALL {
        services.kill(service);
    }
    for service in Service::ALL {
        assert!(!listens(services.port(service)), "{service} is still up");
        services.revive(service).unwrap();
    }
    services
        .rabbitmqctl(&["authenticate_user", "toolbus", amqp_password])
        .unwrap();
    assert_eq!(clients.redis(&urls.redis, &["GET", "kept"]).unwrap(), "yes");

    let pid_file = fs::read_to_string(dir.join("services/postgres/postmaster.pid")).unwrap();
    let postmaster = Process::find(pid_file.lines().next().unwrap().parse().unwrap()).unwrap();
    postmaster.signal(Signal::KILL);
    eventually("PostgreSQL is back", || {
        !postmaster.is_alive() && sql("TABLE kept").is_ok_and(|row| row == "[1,2]")
    });

    let extra = ExtraRedis::start(&services).unwrap();
    assert_eq!(
        clients.redis(&extra.url(), &["EXISTS", "kept"]).unwrap(),
        "0"
    );
    let extra_port = extra.port();
    drop(extra);
    assert!(!listens(extra_port));

    services.stop();
    assert!(
        !Service::ALL
            .into_iter()
            .any(|service| listens(services.port(service)))
    );
    assert!(matches!(
        services.revive(Service::Redis),
        Err(Error::Stopped)
    ));
    drop(services);

    let services = Services::start(config).unwrap();
    assert!(*services.urls() == urls);
    assert_eq!(sql("TABLE kept").unwrap(), "[1,2]");
    assert_eq!(clients.redis(&urls.redis, &["GET", "kept"]).unwrap(), "yes");
}

pub fn a_killed_owner_leaves_no_process_and_loses_no_data() {
    let dir = tempfile::tempdir().unwrap();
    let mut owner = Owner::spawn(dir.path(), false);
    let (clients, postgres) = owner.wait_until_ready();
    clients
        .sql(&postgres, "CREATE TABLE kept AS SELECT 42")
        .unwrap();

    let tree = descendants(owner.pid());
    let listeners: Vec<_> = tree.iter().flat_map(Process::listeners).collect();
    let loopback = format!("{:08X}:", u32::from_ne_bytes([127, 0, 0, 1]));
    let loopback_v6 = format!("{:032X}:", 1_u32.to_be());
    let is_local =
        |address: &String| address.starts_with(&loopback) || address.starts_with(&loopback_v6);
    assert!(
        listeners.len() >= 5 && listeners.iter().all(is_local),
        "{listeners:?}"
    );
    let terminal_session = Process::find(owner.pid()).unwrap().session;
    assert!(
        tree.iter()
            .all(|process| process.session != terminal_session),
        "Ctrl-C could reach one of {tree:?}"
    );

    for process in &tree {
        process.signal(Signal::STOP);
    }
    owner.kill();
    let services = Services::start(Config {
        remove_on_exit: true,
        ..config(dir.path())
    })
    .unwrap();

    eventually("the first owner's processes are gone", || {
        !tree.iter().any(Process::is_alive)
    });
    assert_eq!(services.urls().postgres, postgres);
    assert_eq!(clients.sql(&postgres, "TABLE kept").unwrap(), "42");
    assert!(
        services
            .rabbitmqctl(&["list_vhosts"])
            .unwrap()
            .contains("made-by-the-owner")
    );
    drop(services);
    assert!(!dir.path().exists());
}

pub fn a_killed_first_start_is_redone_and_a_temporary_directory_is_removed() {
    let dir = tempfile::tempdir().unwrap();
    let owner = Owner::spawn(dir.path(), false);
    eventually("initdb is under way", || {
        dir.path().join("services/postgres/PG_VERSION").exists()
    });
    for process in descendants(owner.pid()) {
        process.signal(Signal::KILL);
    }
    owner.kill();

    // Meanwhile something else has moved into a remembered port.
    let settings = fs::read(dir.path().join("services/settings.json")).unwrap();
    let settings: serde_json::Value = serde_json::from_slice(&settings).unwrap();
    let address = format!("127.0.0.1:{}", settings["ports"]["postgres"]);
    let mut squatter = None;
    eventually("the port is free", || {
        squatter = TcpListener::bind(&address).ok();
        squatter.is_some()
    });

    let mut owner = Owner::spawn(dir.path(), true);
    let (clients, postgres) = owner.wait_until_ready();
    assert_eq!(
        clients.sql(&postgres, "SELECT current_database()").unwrap(),
        "toolbus"
    );
    owner.kill();
    eventually("the directory is removed", || !dir.path().exists());
}

pub fn a_failed_start_shows_the_end_of_the_log() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir_all(dir.path().join("services/redis/appendonlydir")).unwrap();
    fs::write(
        dir.path()
            .join("services/redis/appendonlydir/appendonly.aof.manifest"),
        "damaged\n",
    )
    .unwrap();

    let message = Services::start(config(dir.path()))
        .err()
        .expect("Redis cannot start")
        .to_string();

    assert!(
        message.contains("logs/redis.log") && message.contains("Invalid AOF manifest"),
        "{message}"
    );
}
