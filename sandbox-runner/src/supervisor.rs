//! Sees one run through from outside its sandbox: holds the clock, the lease and the limits, and writes the report.
//! It needs nothing from the worker once it has the spec, so a frozen worker's tool still stops.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use crate::cgroup::{self, Cgroup, Place};
use crate::link::Link;
use crate::namespaces::Namespaces;
use crate::protocol::{Control, End, Limit, Moment, Report, SetupFailure, Spec};
use crate::sandbox::{Event, Heard, Sandbox, Step};
use crate::streams::Streams;
use crate::sys;
use crate::usage::Meter;

/// From `SIGTERM` to `SIGKILL`.
const GRACE: Duration = Duration::from_millis(500);

pub(crate) fn serve(mut link: Link, tier: &Namespaces, place: Option<Place>) {
    let enforcement = cgroup::enforcement(place.is_some());
    let Some(spec) = link.read_spec() else { return };
    let report = spec.and_then(|spec| run(&spec, &mut link, tier, place));
    link.finish(&report.unwrap_or_else(|failure| Report::not_started(failure, enforcement)));
}

/// Fails only before the sandbox is let go, so an error means that the tool never ran.
fn run(spec: &Spec, link: &mut Link, tier: &Namespaces, place: Option<Place>) -> Result<Report, SetupFailure> {
    let deadline = Moment::now() + spec.limits.wall_time;
    let cgroup = place.map(|place| Cgroup::create(place, &spec.limits)).transpose();
    let cgroup = cgroup.map_err(|error| Step::Cgroup.failed(error))?;
    let (streams, stdio) =
        Streams::open(&spec.stdin, spec.limits.stdout_bytes).map_err(|error| Step::Start.failed(error))?;
    let sandbox = tier.launch(spec, stdio, cgroup.as_ref())?;
    let meter = Meter::new(spec.limits, cgroup);
    let mut run = Run {
        sandbox,
        streams,
        next_look: Moment::now() + meter.interval(),
        meter,
        deadline,
        lease_until: spec.lease_until,
        started: false,
        end: None,
        kill_at: None,
    };
    while run.hear_sandbox() {
        run.obey(link.controls());
        run.streams.pump();
        run.enforce();
        run.wait(link);
    }
    Ok(run.conclude())
}

struct Run<'a> {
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
}

impl Run<'_> {
    /// False once the sandbox's first process is gone.
    fn hear_sandbox(&mut self) -> bool {
        loop {
            match self.sandbox.listen() {
                Heard::Nothing => return true,
                Heard::Gone => return false,
                Heard::Event(Event::Starting, views) => {
                    self.started = true;
                    self.meter.watch(views);
                }
                Heard::Event(Event::Ended(end @ End::NotStarted(_)), _) => self.end = Some(end),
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
        // A tree that is outgrowing its memory or processes would spend the grace growing.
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

    fn conclude(mut self) -> Report {
        self.sandbox.signal(Signal::KILL);
        // PID 1 can be reaped only once its namespace is empty.
        let init = sys::reap(self.sandbox.init).expect("init is our child and no signal is handled");
        let output = self.streams.finish();
        let breach = self.meter.breach().or(output.overflowed.then_some(Limit::Stdout));
        let end = match (self.end, breach) {
            (None | Some(End::Exited(_) | End::Signalled(_)), Some(limit)) => End::OverLimit(limit),
            (Some(End::LeaseLapsed), _) if !self.started => End::NotStarted(SetupFailure::LeaseLapsed),
            (Some(end), _) => end,
            (None, None) if self.started => End::Signalled(Signal::KILL.as_raw()),
            (None, None) => End::NotStarted(Step::Start.failed(format_args!("it ended with {}", init.status))),
        };
        Report {
            end,
            stdout: output.stdout,
            stderr_tail: output.stderr_tail,
            cpu: self.meter.cpu(&init),
            memory_peak_bytes: self.meter.memory_peak_bytes(&init),
            enforcement: self.meter.enforcement(),
        }
    }
}
