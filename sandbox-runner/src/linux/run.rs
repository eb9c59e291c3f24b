//! Watches one sandbox: enforces its timeout, lease and limits, and reports how it ended. It needs
//! nothing from the worker once it has the spec, so a frozen worker's tool still stops.

use std::borrow::Cow;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::ExitStatus;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use crate::folder;
use crate::linux::cgroup::Cgroup;
use crate::linux::link::WorkerLink;
use crate::linux::sandbox::{InitEvent, PolledEvent, Sandbox};
use crate::linux::setup_step::SetupStep;
use crate::linux::streams::Streams;
use crate::linux::usage::UsageMeter;
use crate::linux::{landlock, sys};
use crate::protocol::{
    BootInstant, Control, Limit, Report, Reuse, Role, RunEnd, SetupFailure, Spec,
};

/// The time between `SIGTERM` and `SIGKILL`.
const KILL_GRACE: Duration = Duration::from_millis(500);
/// How often the limits of a warm child are checked while it waits for its call.
const STANDBY_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// What is left to clean up or reuse once a run's report is ready.
pub(crate) enum PendingCleanup {
    /// The run's cgroup, which is empty by now.
    Cgroup(Option<Cgroup>),
    /// A sandbox whose processes have been killed but not reaped. The report is sent first.
    Sandbox(Box<UnreapedSandbox>),
}

pub(crate) struct UnreapedSandbox {
    sandbox: Sandbox,
    meter: UsageMeter,
    _context_file: Option<OwnedFd>,
}

impl UnreapedSandbox {
    /// Waits for the sandbox's processes to go, and returns the emptied cgroup.
    pub(crate) fn reap(self) -> Option<Cgroup> {
        self.sandbox.signal(Signal::KILL);
        let _ = sys::reap(self.sandbox.init);
        self.meter.into_cgroup()
    }
}

pub(crate) struct Run<'a> {
    sandbox: Sandbox,
    streams: Streams<'a>,
    meter: UsageMeter,
    deadline: BootInstant,
    lease_until: BootInstant,
    next_poll: BootInstant,
    started: bool,
    /// Whichever came first: the tool's own end, or a reason to stop it.
    end: Option<RunEnd>,
    kill_at: Option<BootInstant>,
    context_file: Option<OwnedFd>,
    is_tree_killed: bool,
}

impl<'a> Run<'a> {
    pub(crate) fn new(
        sandbox: Sandbox,
        streams: Streams<'a>,
        meter: UsageMeter,
        deadline: BootInstant,
        lease_until: BootInstant,
    ) -> Self {
        Self {
            sandbox,
            streams,
            next_poll: BootInstant::now() + meter.poll_interval(),
            meter,
            deadline,
            lease_until,
            started: false,
            end: None,
            kill_at: None,
            context_file: None,
            is_tree_killed: false,
        }
    }

    pub(crate) fn run_to_end(
        mut self,
        spec: &Spec,
        link: &mut WorkerLink,
    ) -> (Report, PendingCleanup) {
        let call = if spec.role == Role::Child {
            self.stand_by(link).map(Cow::Owned)
        } else {
            Some(Cow::Borrowed(spec))
        };
        // Rebinding shortens the lifetime, so that the run can borrow its input from `call`.
        let mut run: Run = self;
        if let Some(call) = &call {
            run.streams.set_input(&call.stdin);
            while run.handle_sandbox_events() {
                run.apply_controls(link.controls());
                run.streams.pump();
                run.enforce_limits();
                run.wait(link);
            }
        }
        run.into_report(spec.limits.out_bytes)
    }

    /// Waits until a warm child's sandbox is built and its call has arrived. Returns `None` if the
    /// run ended before the child saw the call.
    fn stand_by(&mut self, link: &mut WorkerLink) -> Option<Spec> {
        let mut call = None;
        self.deadline = self.lease_until;
        while self.handle_sandbox_events() && self.end.is_none() {
            if call.is_none() {
                let Ok(next) = link.next_spec() else { break };
                call = next;
                if let Some(call) = &call {
                    self.deadline = BootInstant::now() + call.limits.wall_time;
                    self.lease_until = call.lease_until;
                    self.next_poll = BootInstant::now() + self.meter.poll_interval();
                }
            }
            if call.is_some() {
                self.apply_controls(link.controls());
            }
            self.enforce_limits();
            match (&call, &self.context_file) {
                _ if self.end.is_some() => break,
                (Some(Spec { context, .. }), Some(file)) => {
                    match std::fs::write(format!("/proc/self/fd/{}", file.as_raw_fd()), context) {
                        Ok(()) => return call,
                        Err(error) => {
                            self.end = Some(RunEnd::NotStarted(SetupStep::Root.failed(error)))
                        }
                    }
                    break;
                }
                _ => {}
            }
            // The streams are left alone: the child's stdin must be neither written nor closed
            // before its call arrives.
            let timeout =
                STANDBY_POLL_INTERVAL.min(self.deadline.min(self.lease_until).remaining());
            let mut poll_fds = Vec::from(link.poll_fds());
            poll_fds.push(PollFd::new(&self.sandbox.events, PollFlags::IN));
            let _ = poll(
                &mut poll_fds,
                Some(&Timespec::try_from(timeout).unwrap_or_default()),
            );
        }
        if call.is_none() && !matches!(self.end, Some(RunEnd::NotStarted(_))) {
            self.end = Some(RunEnd::NotStarted(SetupFailure::ParentGone));
        }
        self.started = false;
        self.is_tree_killed = false;
        None
    }

    /// Handles every pending event. Returns false once the sandbox's first process is gone, or will
    /// send no more.
    fn handle_sandbox_events(&mut self) -> bool {
        loop {
            match self.sandbox.poll_event() {
                PolledEvent::Nothing => return true,
                PolledEvent::Closed => return false,
                PolledEvent::Event(InitEvent::Swept, _) => {
                    self.is_tree_killed = true;
                    return false;
                }
                PolledEvent::Event(InitEvent::Starting, mut descriptors) => {
                    self.started = true;
                    self.context_file = descriptors.drain(3..).next();
                    self.meter.watch(descriptors);
                }
                PolledEvent::Event(InitEvent::Used { cpu, memory_bytes }, _) => {
                    self.meter.record_reported_usage(cpu, memory_bytes)
                }
                PolledEvent::Event(InitEvent::Ended(end @ RunEnd::NotStarted(_)), _) => {
                    self.end = self
                        .end
                        .take()
                        .filter(|first| matches!(first, RunEnd::NotStarted(_)))
                        .or(Some(end));
                }
                PolledEvent::Event(InitEvent::Ended(end), _) => {
                    self.end.get_or_insert(end);
                    // In case the SIGTERM was somebody else's.
                    self.kill_at.get_or_insert(BootInstant::now() + KILL_GRACE);
                }
            }
        }
    }

    fn apply_controls(&mut self, controls: Vec<Control>) {
        for control in controls {
            match control {
                Control::ExtendLease(until) => self.lease_until = self.lease_until.max(until),
                Control::Kill => self.stop(RunEnd::Killed),
            }
        }
    }

    fn enforce_limits(&mut self) {
        let now = BootInstant::now();
        if self.streams.overflowed() {
            self.stop(RunEnd::OverLimit(Limit::Stdout));
        }
        if now >= self.deadline.min(self.lease_until) {
            self.stop(if self.deadline <= self.lease_until {
                RunEnd::TimedOut
            } else {
                RunEnd::LeaseLapsed
            });
        }
        if now >= self.next_poll {
            if let Some(limit) = self.meter.exceeded_limit() {
                self.stop(RunEnd::OverLimit(limit));
            }
            self.next_poll = BootInstant::now() + self.meter.poll_interval();
        }
        if self.kill_at.take_if(|kill_at| now >= *kill_at).is_some() {
            self.kill();
        }
    }

    fn stop(&mut self, reason: RunEnd) {
        // A process tree that is over its memory or process limit would spend the grace period
        // growing.
        if !self.started || matches!(reason, RunEnd::OverLimit(Limit::Memory | Limit::Processes)) {
            self.kill();
        } else if self.end.is_none() {
            self.sandbox.signal(Signal::TERM);
            self.kill_at = Some(BootInstant::now() + KILL_GRACE);
        }
        self.end.get_or_insert(reason);
    }

    fn kill(&mut self) {
        // The kernel forgets the CPU time of processes that die with their namespace.
        self.meter.sample();
        self.sandbox.signal(Signal::KILL);
        self.meter.lift_cpu_limit();
    }

    fn wait(&self, link: &WorkerLink) {
        let wake_at = if self.end.is_none() {
            Some(self.deadline.min(self.lease_until))
        } else {
            self.kill_at
        };
        let timeout = wake_at
            .map_or(self.next_poll, |wake_at| wake_at.min(self.next_poll))
            .remaining();
        let mut poll_fds = vec![PollFd::new(&self.sandbox.events, PollFlags::IN)];
        poll_fds.extend(self.streams.poll_fds());
        // A socket that has hung up is always ready, and nothing the worker says matters any more.
        if self.end.is_none() {
            poll_fds.extend(link.poll_fds());
        }
        let _ = poll(
            &mut poll_fds,
            Some(&Timespec::try_from(timeout).unwrap_or_default()),
        );
    }

    fn into_report(mut self, out_bytes: u64) -> (Report, PendingCleanup) {
        let status = (!self.is_tree_killed).then(|| self.reap());
        let output = self.streams.finish();
        let exceeded_limit = self
            .meter
            .exceeded_limit()
            .or(output.overflowed.then_some(Limit::Stdout));
        let end = match (self.end, exceeded_limit) {
            (None | Some(RunEnd::Exited(_) | RunEnd::Signalled(_)), Some(limit)) => {
                RunEnd::OverLimit(limit)
            }
            (Some(RunEnd::LeaseLapsed), _) if !self.started => {
                RunEnd::NotStarted(SetupFailure::LeaseLapsed)
            }
            (Some(end), _) => end,
            (None, None) if self.started => RunEnd::Signalled(Signal::KILL.as_raw()),
            (None, None) => RunEnd::NotStarted(
                SetupStep::Start
                    .failed(format_args!("it ended with {}", status.unwrap_or_default())),
            ),
        };
        let mut report = Report {
            end,
            out_files: Vec::new(),
            stdout: output.stdout,
            stderr_tail: output.stderr_tail,
            cpu: self.meter.cpu(),
            memory_peak_bytes: self.meter.memory_peak_bytes(),
            enforcement: self.meter.enforcement(),
            // The supervisor fills this in.
            reuse: Reuse::default(),
        };
        if let Some(out) = self.meter.out_folder() {
            folder::add_out_files(&mut report, out, out_bytes);
        }
        if !self.is_tree_killed {
            return (report, PendingCleanup::Cgroup(self.meter.into_cgroup()));
        }
        let unreaped = UnreapedSandbox {
            sandbox: self.sandbox,
            meter: self.meter,
            _context_file: self.context_file,
        };
        (report, PendingCleanup::Sandbox(unreaped.into()))
    }

    fn reap(&mut self) -> ExitStatus {
        self.sandbox.signal(Signal::KILL);
        // PID 1 can be reaped only once its namespace is empty.
        let init =
            sys::reap(self.sandbox.init).expect("init is our child and no signal is handled");
        if self.sandbox.host_folder.is_some() {
            landlock::session::kill_and_reap(self.sandbox.init);
        }
        self.meter
            .record_reported_usage(init.cpu, init.largest_process_bytes);
        init.status
    }
}
