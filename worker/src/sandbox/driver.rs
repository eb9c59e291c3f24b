//! Drives one run: sends its spec, forwards lease renewals and stops, serves its channel and port
//! forwards, and reads its report.

use std::hash::Hash;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use futures::future::pending;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_sandbox_runner as runner;
use toolbus_sandbox_runner::Runner;
use toolbus_sandbox_runner::protocol::{Control, Report, Reuse, SetupFailure, Spec, Tier};
use toolbus_schemas::CallError;

use super::ending::{FinishedRun, setup_error};
use super::proxy::Proxy;
use super::{Job, Sandbox, StopSignal, channel};

/// How long past the tool's timeout the runner has to report.
const REPORT_GRACE: Duration = Duration::from_secs(30);
/// How long after the report the channel has to close.
const CHANNEL_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// A run's socket and its channel. Dropping the socket kills the run.
pub(super) type AsyncRunSockets = (UnixStream, UnixStream);

impl Sandbox {
    /// Runs `spec` on the given sockets. Fails if no report arrives.
    pub(super) async fn drive_run(
        &self,
        job: &Job<'_>,
        mut spec: Spec,
        sockets: Result<AsyncRunSockets, CallError>,
    ) -> Result<FinishedRun, AttemptEnd> {
        let mut stop_signal = job.stop_signal.clone();
        spec.lease_until = stop_signal.lease_deadline().ok_or(AttemptEnd::HandedBack)?;
        let (socket, channel) = sockets.map_err(|error| AttemptEnd::NotStarted(error.into()))?;
        let proxy = Proxy::new(
            &job.limits.network,
            &self.config.allow_private,
            job.credentials,
            self.authority.lock().clone(),
        );
        let mut sources = Vec::new();
        let run_ended = CancellationToken::new();
        let run = async {
            let _cancel_on_exit = run_ended.clone().drop_guard();
            timeout(
                spec.limits.wall_time + REPORT_GRACE,
                control_until_report(socket, &spec, stop_signal),
            )
            .await
        };
        let serve = async {
            let listeners = if spec.doors.is_empty() {
                Vec::new()
            } else {
                receive_descriptors(&channel).await.unwrap_or_default()
            };
            let listen = channel::listen(channel, job, &mut sources);
            tokio::join!(
                listen,
                run_ended.run_until_cancelled(proxy.serve(listeners))
            )
        };
        // A run that was stopped may be in the middle of a request, which will get no answer.
        let drain = async {
            run_ended.cancelled().await;
            let _ = timeout(
                CHANNEL_DRAIN_TIMEOUT,
                job.stop_signal.clone().stop_requested(),
            )
            .await;
        };
        let serve = async {
            tokio::select! {
                _ = serve => {}
                () = drain => {}
            }
        };
        let (Ok(Ok(report)), ()) = tokio::join!(run, serve) else {
            tracing::error!(
                invocation_id = job.context.invocation_id,
                "the sandbox runner gave no report"
            );
            return Err(AttemptEnd::Lost);
        };
        count_reuse(report.reuse);
        Ok(FinishedRun {
            report,
            sources,
            denials: proxy.denials(),
            was_masked: proxy.scrub_count() > 0,
        })
    }

    /// Runs the spec's command in a newly built sandbox.
    pub(super) async fn start_cold(
        &self,
        job: &Job<'_>,
        spec: Spec,
    ) -> Result<FinishedRun, AttemptEnd> {
        let reuse_key = (
            job.context.tenant_id,
            &job.staged.bundle.folder.0,
            &job.limits.mounts,
            &job.limits.network,
        );
        let run = async {
            let sockets = self.open_for_job(job, reuse_key, &spec.tier, &[]);
            self.drive_run(job, spec, sockets).await
        };
        self.start_limiter.run_limited(run).await
    }

    /// Opens a run that may share a supervisor with others of the same `reuse_key`, unless the call
    /// has secrets.
    pub(super) fn open_for_job(
        &self,
        job: &Job,
        reuse_key: impl Hash,
        tier: &Tier,
        handed: &[BorrowedFd],
    ) -> Result<AsyncRunSockets, CallError> {
        if job.has_secrets() {
            self.open(tier, handed)
        } else {
            self.open_async(|runner| runner.open_reusable(tier, handed, reuse_key))
        }
    }

    pub(super) fn open(
        &self,
        tier: &Tier,
        handed: &[BorrowedFd],
    ) -> Result<AsyncRunSockets, CallError> {
        self.open_async(|runner| runner.open(tier, handed))
    }

    fn open_async(
        &self,
        open: impl FnOnce(&Runner) -> io::Result<runner::RunSockets>,
    ) -> Result<AsyncRunSockets, CallError> {
        let into_async = |socket: std::os::unix::net::UnixStream| {
            socket.set_nonblocking(true)?;
            UnixStream::from_std(socket)
        };
        let sockets = open(self.tiers.runner()?);
        sockets
            .and_then(|sockets| Ok((into_async(sockets.socket)?, into_async(sockets.channel)?)))
            .map_err(|error| {
                let remedy = "Check the worker's limits on processes and open files.".to_owned();
                setup_error(SetupFailure::Sandbox {
                    cause: format!("the sandbox runner cannot be reached: {error}"),
                    remedy,
                })
            })
    }
}

fn count_reuse(reuse: Reuse) {
    let resources = [
        ("supervisor", reuse.supervisor),
        ("network_namespace", reuse.network_namespace),
        ("warm_parent", reuse.warm_parent),
    ];
    for (resource, was_reused) in resources {
        if was_reused {
            count_reused(resource);
        }
    }
}

/// Counts something that a run found ready, and so did not have to create.
pub(super) fn count_reused(resource: &'static str) {
    metrics::counter!("toolbus_sandbox_reuses_total", "resource" => resource).increment(1);
}

pub(super) async fn receive_descriptors(channel: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    channel
        .async_io(Interest::READABLE, || {
            runner::receive_descriptors(channel.as_fd())
        })
        .await
}

pub(super) async fn control_until_report(
    mut socket: UnixStream,
    spec: &Spec,
    mut stop_signal: StopSignal,
) -> io::Result<Report> {
    let (mut from_runner, mut to_runner) = socket.split();
    let control = async {
        to_runner.write_all(&spec.encode()).await?;
        while let Some(deadline) = stop_signal.next_lease_deadline().await {
            to_runner
                .write_all(&Control::ExtendLease(deadline).encode())
                .await?;
        }
        to_runner.write_all(&Control::Kill.encode()).await
    };
    // A failed write means that the run is over, which the report tells.
    let control = async {
        let _ = control.await;
        pending().await
    };
    let mut report = Vec::new();
    tokio::select! {
        read = from_runner.read_to_end(&mut report) => read?,
        never = control => never,
    };
    Report::decode(&report)
}
