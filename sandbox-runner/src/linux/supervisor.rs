//! Sees one run through from outside its sandbox: holds the clock, the lease and the limits, and writes the report.
//! It needs nothing from the worker once it has the spec, so a frozen worker's tool still stops.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use crate::linux::cgroup::{self, Cgroup, Entrance, Place};
use crate::linux::host::Host;
use crate::linux::link::Link;
use crate::linux::sandbox::{Event, Heard, Order, Sandbox, Step};
use crate::linux::streams::Streams;
use crate::linux::usage::{Census, Meter};
use crate::linux::{landlock, namespaces, sys};
use crate::protocol::{Control, End, Limit, Moment, Report, Role, SetupFailure, Spec, Tier};

/// From `SIGTERM` to `SIGKILL`.
const GRACE: Duration = Duration::from_millis(500);

/// `parent` is what the worker has handed over of a warm parent, or a server's pipes.
pub(crate) fn serve(mut link: Link, host: &Host, place: Option<Place>, parent: Vec<OwnedFd>) {
    let enforcement = cgroup::enforcement(place.is_some());
    let Some(spec) = link.read_spec() else { return };
    let report = spec.and_then(|spec| run(&spec, &mut link, host, place, parent));
    // Whoever waits on the channel learns now that the tool is gone.
    let _ = std::fs::File::open("/dev/null").and_then(|nothing| sys::set_channel(nothing.into()));
    link.finish(&report.unwrap_or_else(|failure| Report::not_started(failure, enforcement)));
}

/// Fails only before the sandbox is let go, so an error means that the tool never ran.
fn run(
    spec: &Spec,
    link: &mut Link,
    host: &Host,
    place: Option<Place>,
    parent: Vec<OwnedFd>,
) -> Result<Report, SetupFailure> {
    let deadline = Moment::now() + spec.limits.wall_time;
    let mut limits = spec.limits;
    if let Tier::Gvisor { .. } = spec.tier {
        limits.processes = namespaces::gvisor_host_tasks(limits.processes);
    }
    let cgroup = place.map(|place| Cgroup::create(place, &limits)).transpose();
    let cgroup = cgroup.map_err(|error| Step::Cgroup.failed(error))?;
    let (streams, stdio) =
        Streams::open(&spec.stdin, spec.limits.stdout_bytes).map_err(|error| Step::Start.failed(error))?;
    let (sandbox, census) = launch(spec, host, cgroup.as_ref(), stdio, parent)?;
    let meter = Meter::new(spec.limits, cgroup, census);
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
    Ok(run.conclude(spec.limits.out_bytes))
}

fn launch(
    spec: &Spec,
    host: &Host,
    cgroup: Option<&Cgroup>,
    mut stdio: [OwnedFd; 3],
    mut parent: Vec<OwnedFd>,
) -> Result<(Sandbox, Census), SetupFailure> {
    if spec.role == Role::Server {
        stdio.iter_mut().zip(parent.drain(..)).for_each(|(own, handed)| *own = handed);
    }
    let no_cgroup = |error| Step::Cgroup.failed(error);
    let entrance = cgroup.map_or(Ok(Entrance::Tasks(Vec::new())), Cgroup::entrance).map_err(no_cgroup)?;
    let order = Order { host, spec, entrance, has_cgroup: cgroup.is_some() };
    host.identity.hand_over(&stdio).map_err(|error| Step::User.failed(error))?;
    match (&spec.tier, spec.role) {
        (Tier::Namespaces, Role::Program | Role::Server) => Ok((namespaces::launch(&order, stdio)?, Census::Namespace)),
        (Tier::Namespaces, Role::Parent) => Ok((namespaces::launch(&order, stdio)?, Census::WithoutChildren)),
        (Tier::Namespaces, Role::Child) => {
            let cgroup = cgroup.map_or(Ok(Vec::new()), Cgroup::late_entrance).map_err(no_cgroup)?;
            Ok((namespaces::launch_child(&order, stdio, parent, &cgroup)?, Census::Namespace))
        }
        (Tier::Gvisor { .. }, Role::Program | Role::Server) => Ok((namespaces::launch(&order, stdio)?, Census::Gvisor)),
        (Tier::Landlock { newest_version }, Role::Program | Role::Server) => {
            let sandbox = landlock::launch(&order, stdio, *newest_version)?;
            let census = Census::Session(sandbox.init);
            Ok((sandbox, census))
        }
        (Tier::None | Tier::Landlock { .. } | Tier::Gvisor { .. }, _) => Err(Step::Start.failed("no such sandbox")),
    }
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

    fn conclude(mut self, out_bytes: u64) -> Report {
        self.sandbox.signal(Signal::KILL);
        // PID 1 can be reaped only once its namespace is empty.
        let init = sys::reap(self.sandbox.init).expect("init is our child and no signal is handled");
        if self.sandbox.on_host.is_some() {
            landlock::session::end(self.sandbox.init);
        }
        let output = self.streams.finish();
        let breach = self.meter.breach().or(output.overflowed.then_some(Limit::Stdout));
        let end = match (self.end, breach) {
            (None | Some(End::Exited(_) | End::Signalled(_)), Some(limit)) => End::OverLimit(limit),
            (Some(End::LeaseLapsed), _) if !self.started => End::NotStarted(SetupFailure::LeaseLapsed),
            (Some(end), _) => end,
            (None, None) if self.started => End::Signalled(Signal::KILL.as_raw()),
            (None, None) => End::NotStarted(Step::Start.failed(format_args!("it ended with {}", init.status))),
        };
        let report = Report {
            end,
            out_files: Vec::new(),
            stdout: output.stdout,
            stderr_tail: output.stderr_tail,
            cpu: self.meter.cpu(&init),
            memory_peak_bytes: self.meter.memory_peak_bytes(&init),
            enforcement: self.meter.enforcement(),
        };
        match self.meter.out_folder() {
            Some(out) => report.collect(out, out_bytes),
            None => report,
        }
    }
}
