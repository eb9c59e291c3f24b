//! The three services as one value.

use std::fs::File;
use std::panic;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle, ScopedJoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use toolbus_packages::{Cache, Lockfile, Progress};

use crate::error::IoContext;
use crate::launcher::Janitor;
use crate::service::{LaunchContext, RunningService, postgres, rabbitmq, redis};
use crate::stack_dir::StackDir;
use crate::supervisor::ServiceSupervisor;
use crate::{Error, Result, Service};

const PACKAGES: [&str; 4] = [
    "rabbitmq-server",
    "postgresql>=16",
    "pgvector>=0.8",
    "redis-server",
];
const STOP_GRACE: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub struct Config {
    /// Holds the data in `services/` and the logs in `logs/`. Other names in it are the caller's.
    pub dir: PathBuf,
    /// An executable whose `main` begins with [`run_if_asked`](crate::run_if_asked).
    pub launcher: PathBuf,
    pub cache: Cache,
    pub progress: Progress,
    /// Remove all of `dir` when the services are stopped or their owner ends, even by `SIGKILL`.
    pub remove_on_exit: bool,
    /// Start a service again when it ends by itself. One ended by [`Services::kill`] stays down.
    pub restart_on_crash: bool,
}

/// The services' URLs. Each holds a password.
#[derive(Clone, Eq, PartialEq)]
pub struct Urls {
    pub amqp: String,
    pub postgres: String,
    pub redis: String,
}

/// RabbitMQ, PostgreSQL and Redis, running on loopback until this is stopped or dropped, or the
/// process ends.
pub struct Services {
    context: Arc<LaunchContext>,
    urls: Urls,
    /// In the order of [`Service::ALL`].
    supervisors: [Arc<ServiceSupervisor>; 3],
    resources: Mutex<Option<HeldResources>>,
}

/// What is released when the services stop, in this order.
struct HeldResources {
    restart_threads: Vec<JoinHandle<()>>,
    janitor: Option<Janitor>,
    _dir_lock: File,
}

impl Services {
    /// Installs whatever is missing, and returns once all three answer.
    pub fn start(config: Config) -> Result<Self> {
        let launcher = path::absolute(&config.launcher).path_context("find", &config.launcher)?;
        let (stack_dir, dir_lock) = StackDir::claim(&config.dir)?;
        let janitor = config
            .remove_on_exit
            .then(|| Janitor::spawn(&launcher, stack_dir.dir(), &dir_lock))
            .transpose()?;
        let prefix = install(
            &config.cache,
            &stack_dir.services_dir().join("packages.json"),
            config.progress,
        )?;
        let settings = stack_dir.settings()?;
        let urls = Urls {
            amqp: rabbitmq::url(&settings.rabbitmq),
            postgres: postgres::url(&settings.postgres),
            redis: redis::url(&settings.redis),
        };
        let context = Arc::new(LaunchContext {
            stack_dir,
            settings,
            launcher,
            prefix,
            stopping: AtomicBool::new(false),
        });
        let supervisors = Service::ALL
            .map(|service| Arc::new(ServiceSupervisor::new(service, Arc::clone(&context))));

        let watched = supervisors
            .iter()
            .filter(|_| config.restart_on_crash)
            .cloned();
        let restart_threads = watched
            .map(|supervisor| thread::spawn(move || supervisor.run_restart_loop()))
            .collect();
        let resources = Mutex::new(Some(HeldResources {
            restart_threads,
            janitor,
            _dir_lock: dir_lock,
        }));
        let services = Self {
            context,
            urls,
            supervisors,
            resources,
        };
        services.start_all()?;
        Ok(services)
    }

    pub fn urls(&self) -> &Urls {
        &self.urls
    }

    pub fn port(&self, service: Service) -> u16 {
        let settings = &self.context.settings;
        match service {
            Service::RabbitMq => settings.rabbitmq.port.number(),
            Service::Postgres => settings.postgres.port.number(),
            Service::Redis => settings.redis.port.number(),
        }
    }

    /// The directory of the services' programs, among them `psql` and `redis-cli`.
    pub fn bin_dir(&self) -> PathBuf {
        self.context.prefix.join("bin")
    }

    /// Sends `SIGKILL` to every process of the service, and returns when they are gone.
    /// To kill RabbitMQ soon after declaring a queue, call [`Services::flush_queue_names`] first.
    pub fn kill(&self, service: Service) {
        self.supervisors[service as usize].bring_down(RunningService::kill);
    }

    /// Starts the service again with the same port and data, unless it is running, and returns once
    /// it answers.
    pub fn revive(&self, service: Service) -> Result<()> {
        self.supervisors[service as usize].ensure_up()
    }

    /// Runs `rabbitmqctl` against this broker, and returns its output and its warnings together.
    pub fn rabbitmqctl(&self, args: &[&str]) -> Result<String> {
        rabbitmq::Node::standalone(&self.context).rabbitmqctl(args)
    }

    /// Makes the quorum queues declared so far survive a kill. RabbitMQ 4.2 writes a new queue's
    /// name to disk about half a second late. Killed sooner, it comes back with that queue empty
    /// and refusing messages.
    pub fn flush_queue_names(&self) -> Result<()> {
        self.rabbitmqctl(&["eval", "[ok = dets:sync(Table) || Table <- dets:all()]."])
            .map(drop)
    }

    /// Shuts the services down for good, and gives up the directory.
    pub fn stop(&self) {
        let mut resources = self.resources.lock();
        let Some(HeldResources {
            restart_threads,
            janitor,
            _dir_lock,
        }) = resources.take()
        else {
            return;
        };
        self.context.stopping.store(true, Ordering::SeqCst);
        // Data that is about to be removed is not worth a clean shutdown.
        let worth_keeping = janitor.is_none();
        self.in_parallel(|supervisor| {
            supervisor.bring_down(|running| {
                if worth_keeping {
                    running.stop(STOP_GRACE)
                } else {
                    drop(running)
                }
            });
        });
        for restart_thread in restart_threads {
            let _ = restart_thread.join();
        }
        drop(janitor);
    }

    pub(crate) fn context(&self) -> &Arc<LaunchContext> {
        &self.context
    }

    /// Starts the services in parallel. The first failure cancels the other starts, and is the one
    /// reported.
    fn start_all(&self) -> Result<()> {
        let cancel_others = |_: &Error| self.context.stopping.store(true, Ordering::SeqCst);
        let outcomes =
            self.in_parallel(|supervisor| supervisor.ensure_up().inspect_err(cancel_others));
        let cause = outcomes
            .into_iter()
            .filter_map(Result::err)
            .find(|error| !matches!(error, Error::Stopped));
        cause.map_or(Ok(()), Err)
    }

    fn in_parallel<T: Send>(&self, act: impl Fn(&ServiceSupervisor) -> T + Sync) -> [T; 3] {
        thread::scope(|scope| {
            self.supervisors
                .each_ref()
                .map(|supervisor| scope.spawn(|| act(supervisor)))
                .map(join)
        })
    }
}

impl Drop for Services {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Installs the versions that `lock_file` names, choosing them first if there is no such file.
fn install(cache: &Cache, lock_file: &Path, progress: Progress) -> Result<PathBuf> {
    let install = async {
        let lock = match Lockfile::read(lock_file)? {
            Some(lock) => lock,
            None => cache.pin(&PACKAGES).await?,
        };
        let prefix = cache.install(&lock, progress).await?;
        lock.write(lock_file)?;
        Ok(prefix)
    };
    // Use a separate thread, because the caller's thread may belong to another runtime.
    thread::scope(|scope| {
        join(scope.spawn(|| {
            tokio::runtime::Runtime::new()
                .context("start an async runtime")?
                .block_on(install)
        }))
    })
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| panic::resume_unwind(panic))
}
