//! Watches one sandbox: enforces its timeout, lease and limits, and reports how it ended. It needs nothing from the worker once it has the spec, so a frozen worker's tool still stops.

use std::borrow::Cow;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::ExitStatus;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use crate::linux::cgroup::Cgroup;
use crate::linux::link::Link;
use crate::linux::sandbox::{Event, Heard, Sandbox, Step};
use crate::linux::streams::Streams;
use crate::linux::usage::Meter;
use crate::linux::{landlock, sys};
use crate::protocol::{Control, End, Limit, Moment, Report, Role, SetupFailure, Spec};

/// The time between `SIGTERM` and `SIGKILL`.
const GRACE: Duration = Duration::from_millis(500);
/// How often the limits of a warm child are checked while it waits for its call.
const STANDBY_LOOK: Duration = Duration::from_secs(1);

/// What is left to clean up or reuse once a run's report is ready.
pub(crate) enum Remains {
    /// The run's cgroup, which is empty by now.
    Cgroup(Option<Cgroup>),
    /// A sandbox whose processes have been killed but not reaped. The report is sent first.
    Sandbox(Box<Unreaped>),
}

pub(crate) struct Unreaped {
    sandbox: Sandbox,
    meter: Meter,
    _context_file: Option<OwnedFd>,
}

impl Unreaped {
    /// Waits for the sandbox's processes to go, and returns the emptied cgroup.
    pub(crate) fn clear(self) -> Option<Cgroup> {
        self.sandbox.signal(Signal::KILL);
        let _ = sys::reap(self.sandbox.init);
        self.meter.into_cgroup()
    }
}

pub(crate) struct Run<'a> {
    sandbox: Sandbox,
    streams: Streams<'a>,
    meter: Meter,
    deadline: Moment,
    lease_until: Moment,
    next_look: Moment,
    started: bool,
    /// Whichever came first: the tool's own end, or a reason to stop it.
    end: Option<End>,
    kill_at: Option<Moment>,
    context_file: Option<OwnedFd>,
    is_swept: bool,
}

impl<'a> Run<'a> {
    pub(crate) fn new(
        sandbox: Sandbox,
        streams: Streams<'a>,
        meter: Meter,
        deadline: Moment,
        lease_until: Moment,
    ) -> Self {
        Self {
            sandbox,
            streams,
            next_look: Moment::now() + meter.interval(),
            meter,
            deadline,
            lease_until,
            started: false,
            end: None,
            kill_at: None,
            context_file: None,
            is_swept: false,
        }
    }

    pub(crate) fn see_through(mut self, spec: &Spec, link: &mut Link) -> (Report, Remains) {
        let call =
            if spec.role == Role::Child { self.stand_by(link).map(Cow::Owned) } else { Some(Cow::Borrowed(spec)) };
        // Rebinding shortens the lifetime, so that the run can borrow its input from `call`.
        let mut run: Run = self;
        if let Some(call) = &call {
            run.streams.feed(&call.stdin);
            while run.hear_sandbox() {
                run.obey(link.controls());
                run.streams.pump();
                run.enforce();
                run.wait(link);
            }
        }
        run.conclude(spec.limits.out_bytes)
    }

    /// Waits until a warm child's sandbox is built and its call has arrived. Returns `None` if the run ended before the child saw the call.
    fn stand_by(&mut self, link: &mut Link) -> Option<Spec> {
        let mut call = None;
        self.deadline = self.lease_until;
        while self.hear_sandbox() && self.end.is_none() {
            if call.is_none() {
                let Ok(next) = link.next_spec() else { break };
                call = next.inspect(|call| {
                    (self.deadline, self.lease_until) = (Moment::now() + call.limits.wall_time, call.lease_until);
                    self.next_look = Moment::now() + self.meter.interval();
                });
            }
            if call.is_some() {
                self.obey(link.controls());
            }
            self.enforce();
            match (&call, &self.context_file) {
                _ if self.end.is_some() => break,
                (Some(Spec { context, .. }), Some(file)) => {
                    match std::fs::write(format!("/proc/self/fd/{}", file.as_raw_fd()), context) {
                        Ok(()) => return call,
                        Err(error) => self.end = Some(End::NotStarted(Step::Root.failed(error))),
                    }
                    break;
                }
                _ => {}
            }
            // The streams are left alone: the child's stdin must be neither written nor closed before its call arrives.
            let timeout = STANDBY_LOOK.min(self.deadline.min(self.lease_until).remaining());
            let mut interests = Vec::from(link.interests());
            interests.push(PollFd::new(&self.sandbox.events, PollFlags::IN));
            let _ = poll(&mut interests, Some(&Timespec::try_from(timeout).unwrap_or_default()));
        }
        if call.is_none() && !matches!(self.end, Some(End::NotStarted(_))) {
            self.end = Some(End::NotStarted(SetupFailure::ParentGone));
        }
        (self.started, self.is_swept) = (false, false);
        None
    }

    /// Handles every pending event. Returns false once the sandbox's first process is gone, or will send no more.
    fn hear_sandbox(&mut self) -> bool {
        loop {
            match self.sandbox.listen() {
                Heard::Nothing => return true,
                Heard::Gone => return false,
                Heard::Event(Event::Swept, _) => {
                    self.is_swept = true;
                    return false;
                }
                Heard::Event(Event::Starting, mut views) => {
                    (self.started, self.context_file) = (true, views.drain(3..).next());
                    self.meter.watch(views);
                }
                Heard::Event(Event::Used { cpu, memory_bytes }, _) => self.meter.note(cpu, memory_bytes),
                Heard::Event(Event::Ended(end @ End::NotStarted(_)), _) => {
                    self.end = self.end.take().filter(|first| matches!(first, End::NotStarted(_))).or(Some(end));
                }
                Heard::Event(Event::Ended(end), _) => {
                    self.end.get_or_insert(end);
                    self.kill_at.get_or_insert(Moment::now() + GRACE); // In case the SIGTERM was somebody else's.
                }
            }
        }
    }

    fn obey(&mut self, controls: Vec<Control>) {
        for control in controls {
            match control {
                Control::ExtendLease(until) => self.lease_until = self.lease_until.max(until),
                Control::Kill => self.stop(End::Killed),
            }
        }
    }

    fn enforce(&mut self) {
        let now = Moment::now();
        if self.streams.overflowed() {
            self.stop(End::OverLimit(Limit::Stdout));
        }
        if now >= self.deadline.min(self.lease_until) {
            self.stop(if self.deadline <= self.lease_until { End::TimedOut } else { End::LeaseLapsed });
        }
        if now >= self.next_look {
            if let Some(limit) = self.meter.breach() {
                self.stop(End::OverLimit(limit));
            }
            self.next_look = Moment::now() + self.meter.interval();
        }
        if self.kill_at.take_if(|kill_at| now >= *kill_at).is_some() {
            self.kill();
        }
    }

    fn stop(&mut self, reason: End) {
        // A process tree that is over its memory or process limit would spend the grace period growing.
        if !self.started || matches!(reason, End::OverLimit(Limit::Memory | Limit::Processes)) {
            self.kill();
        } else if self.end.is_none() {
            self.sandbox.signal(Signal::TERM);
            self.kill_at = Some(Moment::now() + GRACE);
        }
        self.end.get_or_insert(reason);
    }

    fn kill(&mut self) {
        self.meter.sample(); // The kernel forgets the CPU time of processes that die with their namespace.
        self.sandbox.signal(Signal::KILL);
        self.meter.lift_cpu_limit();
    }

    fn wait(&self, link: &Link) {
        let alarm = if self.end.is_none() { Some(self.deadline.min(self.lease_until)) } else { self.kill_at };
        let timeout = alarm.map_or(self.next_look, |alarm| alarm.min(self.next_look)).remaining();
        let mut interests = vec![PollFd::new(&self.sandbox.events, PollFlags::IN)];
        interests.extend(self.streams.interests());
        // A socket that has hung up is always ready, and nothing the worker says matters any more.
        if self.end.is_none() {
            interests.extend(link.interests());
        }
        let _ = poll(&mut interests, Some(&Timespec::try_from(timeout).unwrap_or_default()));
    }

    fn conclude(mut self, out_bytes: u64) -> (Report, Remains) {
        let status = (!self.is_swept).then(|| self.reap());
        let output = self.streams.finish();
        let breach = self.meter.breach().or(output.overflowed.then_some(Limit::Stdout));
        let end = match (self.end, breach) {
            (None | Some(End::Exited(_) | End::Signalled(_)), Some(limit)) => End::OverLimit(limit),
            (Some(End::LeaseLapsed), _) if !self.started => End::NotStarted(SetupFailure::LeaseLapsed),
            (Some(end), _) => end,
            (None, None) if self.started => End::Signalled(Signal::KILL.as_raw()),
            (None, None) => {
                End::NotStarted(Step::Start.failed(format_args!("it ended with {}", status.unwrap_or_default())))
            }
        };
        let report = Report {
            end,
            out_files: Vec::new(),
            stdout: output.stdout,
            stderr_tail: output.stderr_tail,
            cpu: self.meter.cpu(),
            memory_peak_bytes: self.meter.memory_peak_bytes(),
            enforcement: self.meter.enforcement(),
        };
        let report = match self.meter.out_folder() {
            Some(out) => report.collect(out, out_bytes),
            None => report,
        };
        if !self.is_swept {
            return (report, Remains::Cgroup(self.meter.into_cgroup()));
        }
        let unreaped = Unreaped { sandbox: self.sandbox, meter: self.meter, _context_file: self.context_file };
        (report, Remains::Sandbox(unreaped.into()))
    }

    fn reap(&mut self) -> ExitStatus {
        self.sandbox.signal(Signal::KILL);
        // PID 1 can be reaped only once its namespace is empty.
        let init = sys::reap(self.sandbox.init).expect("init is our child and no signal is handled");
        if self.sandbox.on_host.is_some() {
            landlock::session::end(self.sandbox.init);
        }
        self.meter.note(init.cpu, init.largest_process_bytes);
        init.status
    }
}
