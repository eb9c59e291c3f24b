//! A program that stays in its sandbox from call to call, and that the worker talks to over its
//! stdin and stdout.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use toolbus_sandbox_runner::protocol::{BootInstant, Report, Role, RunEnd, Spec};
use toolbus_schemas::manifest::Isolation;
use toolbus_schemas::{CallError, Code};

use super::driver::{control_until_report, receive_descriptors};
use super::proxy::Proxy;
use super::{
    AvailableTier, CallCredential, Job, LeaseState, Sandbox, StopSignal, TempFolder, ending,
};

const WALL_TIME: Duration = Duration::from_hours(24 * 365);
/// How long to wait for a program to exit by itself, since its stdout closes a moment before its
/// exit is reported.
const EXIT_GRACE: Duration = Duration::from_millis(200);
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);
const RENEWALS_PER_LEASE: u32 = 8;

/// A program that has been started, with its stdin and its stdout.
pub(crate) type StartedResident = (ResidentProcess, pipe::Sender, pipe::Receiver);

/// A long-lived program in a sandbox. Dropping this kills the program.
pub(crate) struct ResidentProcess {
    pub isolation: Isolation,
    stop: CancellationToken,
    pub(super) proxy: Arc<Proxy>,
    report: watch::Receiver<Option<Report>>,
    has_secrets: bool,
    /// The program sees this folder, and each call's input files are moved into it.
    inputs: TempFolder,
}

impl Sandbox {
    /// Starts a server, and returns it with its stdin and stdout. As with a call, the runner ends
    /// it if this worker is silent for the job's lease.
    pub(crate) fn start_server(&self, job: &Job) -> Result<StartedResident, CallError> {
        let available = self.tiers.choose(job.manifest.isolation)?;
        let lease = job.lease;
        let spec = self.spec(job, &available)?;
        self.start_resident(job, &available, spec, move || BootInstant::now() + lease)
    }

    /// Starts `spec` as a long-lived program. Its lease is extended to `next_deadline()` several
    /// times in each of the job's leases.
    pub(super) fn start_resident(
        &self,
        job: &Job,
        available: &AvailableTier,
        mut spec: Spec,
        next_deadline: impl Fn() -> BootInstant + Send + Sync + 'static,
    ) -> Result<StartedResident, CallError> {
        let renewal_interval = job.lease / RENEWALS_PER_LEASE;
        let inputs = self.new_folder()?;
        spec.inputs_dir = Some(inputs.0.clone());
        spec.role = Role::Server;
        spec.stdin = Vec::new();
        spec.lease_until = next_deadline();
        spec.limits.wall_time = WALL_TIME;
        let pipes = || {
            let (child_stdin, stdin) = io::pipe()?;
            let (stdout, child_stdout) = io::pipe()?;
            let ours = (
                pipe::Sender::from_owned_fd(stdin.into())?,
                pipe::Receiver::from_owned_fd(stdout.into())?,
            );
            io::Result::Ok((ours, child_stdin, child_stdout))
        };
        let ((stdin, stdout), child_stdin, child_stdout) = pipes().map_err(|error| {
            CallError::new(
                Code::NO_SANDBOX,
                format!("the worker cannot make a pipe: {error}"),
            )
        })?;
        let (socket, channel) =
            self.open(&spec.tier, &[child_stdin.as_fd(), child_stdout.as_fd()])?;
        let proxy = Proxy::new(
            &job.limits.network,
            &self.config.allow_private,
            job.credentials,
            self.authority.lock().clone(),
        );

        let (renew, lease_state) = watch::channel(LeaseState::HeldUntil(spec.lease_until));
        let (report_sender, report) = watch::channel(None);
        let stop_signal = StopSignal {
            lease_state,
            interrupt: CancellationToken::new(),
        };
        let stop = stop_signal.interrupt.clone();
        let has_secrets = job.has_secrets();
        let resident = ResidentProcess {
            isolation: available.isolation,
            stop,
            proxy: Arc::clone(&proxy),
            report,
            has_secrets,
            inputs,
        };
        let staged = Arc::clone(job.staged);
        tokio::spawn(async move {
            let serve = async {
                let listeners = if spec.doors.is_empty() {
                    Vec::new()
                } else {
                    receive_descriptors(&channel).await.unwrap_or_default()
                };
                drop(channel);
                proxy.serve(listeners).await
            };
            let renew_lease = async {
                loop {
                    sleep(renewal_interval).await;
                    renew.send_replace(LeaseState::HeldUntil(next_deadline()));
                }
            };
            tokio::select! {
                report = control_until_report(socket, &spec, stop_signal) => {
                    report_sender.send_replace(report.ok());
                }
                never = serve => match never {},
                never = renew_lease => never,
            }
            drop(staged);
        });
        Ok((resident, stdin, stdout))
    }
}

impl ResidentProcess {
    pub(crate) fn set_credentials(&self, credentials: &[CallCredential]) {
        self.proxy.set_credentials(credentials);
    }

    /// Returns how often the program's proxy has scrubbed a credential from a host's response.
    pub(crate) fn scrub_count(&self) -> u64 {
        self.proxy.scrub_count()
    }

    /// Moves a call's input files to where the program sees them. Returns the parameters with their
    /// new paths, and the folder, which is removed when it is dropped.
    pub(crate) fn show_inputs(
        &self,
        folder: &Path,
        parameters: &str,
    ) -> Result<(String, TempFolder), CallError> {
        // The two folders are siblings, and each is named by a new UUID, which no caller can know.
        let [name, parent] = [folder, &self.inputs.0]
            .map(|path| path.file_name().unwrap_or_default().to_string_lossy());
        let moved = TempFolder(self.inputs.0.join(&*name));
        std::fs::rename(folder, &moved.0).map_err(TempFolder::write_error)?;
        let parameters = parameters.replace(&*name, &format!("{parent}/{name}"));
        Ok((parameters, moved))
    }

    pub(crate) fn kill(&self) {
        self.stop.cancel();
    }

    /// Ends a program that has closed its stdout or stopped responding. Returns its report, unless
    /// the runner gives none.
    pub(super) async fn end(&self) -> Option<Report> {
        let mut reports = self.report.clone();
        let _ = timeout(EXIT_GRACE, reports.wait_for(Option::is_some))
            .await
            .is_ok();
        self.kill();
        let _ = timeout(REPORT_TIMEOUT, reports.wait_for(Option::is_some))
            .await
            .is_ok();
        reports.borrow().clone()
    }

    /// Ends a server that has stopped responding. Returns the reason, and separately the end of its
    /// stderr.
    pub(crate) async fn diagnose_exit(&self) -> (CallError, String) {
        let report = self.end().await;
        let error = match report.as_ref().map(|report| &report.end) {
            Some(RunEnd::NotStarted(failure)) => ending::setup_error(failure.clone()),
            Some(RunEnd::Exited(code)) => CallError::new(
                Code::CONNECTION_FAILED,
                format!("the server exited with code {code}"),
            ),
            Some(RunEnd::Signalled(signal)) => CallError::new(
                Code::CONNECTION_FAILED,
                format!("the server was killed by signal {signal}"),
            ),
            Some(RunEnd::OverLimit(limit)) => ending::resident_over_limit("the server", *limit),
            Some(RunEnd::Killed | RunEnd::TimedOut | RunEnd::LeaseLapsed) | None => CallError::new(
                Code::CONNECTION_FAILED,
                "the server stopped talking, and was ended",
            ),
        };
        (
            error,
            report
                .as_ref()
                .map(|report| {
                    ending::stderr_log(self.has_secrets, report)
                        .trim()
                        .to_owned()
                })
                .unwrap_or_default(),
        )
    }
}

impl Drop for ResidentProcess {
    fn drop(&mut self) {
        self.kill();
    }
}
