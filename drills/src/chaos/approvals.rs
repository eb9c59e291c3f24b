//! The approvals drill: scripts wait for approval without a process, survive a restart of
//! everything, and finish once they are approved.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt, stream};
use rustix::process::Signal;
use serde::Serialize;
use serde_json::json;
use tokio::task::block_in_place;
use tokio::time::sleep;
use toolbus_cli_support::output::{Printer, exit_code, note, say};
use toolbus_client::{Bus, Http};
use toolbus_devstack::Service;
use toolbus_schemas::api::{Approval, Ruling, endpoints};

use super::response_recorder::{LATE_DUPLICATE_WAIT, ResponseRecorder};
use super::script_judge::{self, ScriptVerdict, SentScript};
use super::script_kinds::{self, ScriptKind};
use super::stack::{COORDINATORS, Stack};
use super::workload::EFFECT_SCRIPT;
use super::{Args, processes};
use crate::scripts;

const TENANT: &str = "drill";
const KIND: ScriptKind = ScriptKind::AwaitingApproval;
const REQUEST_CONCURRENCY: usize = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A wait is given up when its count has not grown for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the last scripts get to learn that their calls need approval.
const SUSPENSION_WAIT: Duration = Duration::from_secs(2);

#[derive(Serialize)]
struct Report {
    waiting: usize,
    /// The processes that scripts held while they waited.
    script_processes: usize,
    /// All the processes under the workers at that time, such as warm parents and their spares.
    worker_descendants: usize,
    waiting_after_restart: usize,
    /// Scripts that had made their second write before anybody approved it.
    wrote_before_approval: usize,
    /// The time from the first approval to the last outcome.
    seconds_to_finish: f64,
    scripts: ScriptVerdict,
    violations: usize,
}

pub(super) async fn run(
    stack: &mut Stack,
    args: &Args,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let count = args.calls() as usize;
    let bus = prepare_tenant(stack).await?;
    // Nobody may approve a call with the key that made it.
    let approver = stack.http(&stack.create_tenant(TENANT).await?)?;
    check_that_processes_are_seen(&bus).await?;
    let recorder = ResponseRecorder::start(&stack.amqp_url, count).await?;
    block_in_place(|| stack.services.flush_queue_names())?;

    note!("starting {count} scripts");
    submit_scripts(&bus, count).await?;
    let waiting = wait_for_count(count, async || Ok(list_waiting(&approver).await?.len())).await?;
    sleep(SUSPENSION_WAIT).await;
    let script_processes = processes::count_named(&script_kinds::process_name())?;
    let worker_descendants = stack.nodes[COORDINATORS..]
        .iter()
        .map(|worker| processes::count_descendants(worker.child.process.pid()))
        .sum();

    note!("{waiting} wait for approval: kill -9 the coordinators, the workers and the services");
    restart_everything(stack).await?;
    let survivors = list_waiting(&approver).await?;
    let wrote_before_approval = script_judge::writes_by_script(&stack.read_effects())
        .values()
        .filter(|writes| writes.iter().any(|write| write["step"] != 0))
        .count();

    note!("approving {} calls", survivors.len());
    let began = Instant::now();
    approve_all(&approver, &survivors).await?;
    wait_for_count(count, async || Ok(recorder.observations.lock().answered)).await?;
    sleep(LATE_DUPLICATE_WAIT).await;

    let calls = recorder.observations.lock().calls.clone();
    let last_answer = calls.iter().filter_map(|call| call.answered_at).max();
    // No script was running at the restart, so it excuses no failure.
    let sent = calls.iter().enumerate();
    let sent = sent.map(|(number, observed)| SentScript {
        number,
        kind: KIND,
        observed,
        faults_met: 0,
    });
    let scripts = script_judge::judge(sent, &stack.read_effects());
    let report = Report {
        waiting,
        script_processes,
        worker_descendants,
        waiting_after_restart: survivors.len(),
        wrote_before_approval,
        seconds_to_finish: last_answer.map_or(0.0, |at| (at - began).as_secs_f64()),
        violations: scripts.violations
            + script_processes
            + wrote_before_approval
            + count.abs_diff(waiting)
            + waiting.abs_diff(survivors.len()),
        scripts,
    };
    printer.show(&report, Report::print)?;
    Ok(exit_code(report.violations == 0))
}

/// Registers the scripts' tools, and returns a caller that may run scripts.
async fn prepare_tenant(stack: &Stack) -> anyhow::Result<Bus> {
    let command = ["sh", "-c", EFFECT_SCRIPT];
    stack.add_tool("unrepeatable", &command, json!({})).await?;
    let manifest = json!({"requires_approval": true});
    stack.add_tool("needs_approval", &command, manifest).await?;
    stack.create_script_caller(TENANT).await
}

/// Runs a script whose sleep is short enough to keep its process, and looks for that process. If it
/// could not be found, a count of none would prove nothing.
async fn check_that_processes_are_seen(bus: &Bus) -> anyhow::Result<()> {
    let naming = script_kinds::code_to_name_process();
    let code = format!("{naming}import time\ntime.sleep(2)");
    let mut script = std::pin::pin!(scripts::run(bus, &code));
    let mut is_seen = false;
    loop {
        tokio::select! {
            response = &mut script => {
                response?;
                ensure!(is_seen, "the process of a running script cannot be seen in /proc");
                return Ok(());
            }
            () = sleep(POLL_INTERVAL) => {
                is_seen |= processes::count_named(&script_kinds::process_name())? > 0;
            }
        }
    }
}

/// Sends each script with its number as its invocation id.
async fn submit_scripts(bus: &Bus, count: usize) -> Result<(), toolbus_client::Error> {
    let submit = async |number: usize| {
        let request = scripts::request(&KIND.code(number)).with_id(number.to_string());
        bus.submit(request).await.map(drop)
    };
    stream::iter(0..count)
        .map(Ok)
        .try_for_each_concurrent(REQUEST_CONCURRENCY, &submit)
        .await
}

async fn list_waiting(approver: &Http) -> Result<Vec<Approval>, toolbus_client::Error> {
    approver.request(endpoints::ListApprovals).all_pages().await
}

async fn approve_all(approver: &Http, calls: &[Approval]) -> Result<(), toolbus_client::Error> {
    let ruling = Ruling::default();
    stream::iter(calls)
        .map(|call| approver.approve(&call.invocation_id, &ruling))
        .buffer_unordered(REQUEST_CONCURRENCY)
        .try_for_each(async |_| Ok(()))
        .await
}

/// Kills every process before it starts any of them again.
async fn restart_everything(stack: &mut Stack) -> anyhow::Result<()> {
    for node in &stack.nodes {
        node.child.process.signal(Signal::KILL)?;
    }
    for service in Service::ALL {
        block_in_place(|| stack.services.kill(service));
    }
    for service in Service::ALL {
        block_in_place(|| stack.services.revive(service))?;
    }
    for node in &mut stack.nodes {
        block_in_place(|| node.child.restart())?;
    }
    stack.wait_until_ready().await
}

/// Waits until a count reaches `wanted` or stops growing, and returns it.
async fn wait_for_count(
    wanted: usize,
    read_count: impl AsyncFn() -> anyhow::Result<usize>,
) -> anyhow::Result<usize> {
    let mut highest = 0;
    let mut last_progress = Instant::now();
    loop {
        let count = read_count().await?;
        if count > highest {
            highest = count;
            last_progress = Instant::now();
        }
        if count >= wanted || last_progress.elapsed() > STALL_TIMEOUT {
            return Ok(count);
        }
        sleep(POLL_INTERVAL).await;
    }
}

impl Report {
    fn print(&self) {
        say!(
            "{} of {} scripts waited for approval, and held {} processes. The workers had {} \
             processes under them in all.",
            self.waiting,
            self.scripts.sent,
            self.script_processes,
            self.worker_descendants
        );
        say!(
            "After the restart {} still waited, and {} had written without approval.",
            self.waiting_after_restart,
            self.wrote_before_approval
        );
        say!(
            "The last outcome came {:.1} s after the first approval.\n",
            self.seconds_to_finish
        );
        self.scripts.print();
        say!("{} violations.", self.violations);
    }
}
