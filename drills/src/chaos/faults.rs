//! The faults, and how each is caused and healed.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use rustix::process::Signal;
use tokio::task::block_in_place;
use tokio::time::sleep;
use toolbus_devstack::{Cluster, Service};
use toolbus_schemas::topology::Topology;

use super::stack::{COORDINATORS, Stack, WORKERS};
use super::workload::Workload;
use super::{Args, response_recorder};

const DUPLICATE_APP_ID: &str = "copy";
const DUPLICATED_REQUESTS: usize = 300;

/// A fault to inject. Unless it says otherwise, a variant's number is an index into
/// [`Stack::nodes`].
#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Kill(usize),
    Freeze(usize),
    Restart(Service),
    /// Kills this node of the RabbitMQ cluster, after restarting the node that was killed before.
    KillBrokerNode(usize),
    FlushRedis,
    CutLink(usize, Service),
    StallLink(usize, Service),
    DuplicateMessages,
}

/// Chooses the faults and their durations. Each group of eleven contains every kind once. The
/// order, targets and durations come from the seed, and the longest faults last one and a half
/// leases.
pub(super) fn plan(args: &Args, random: &mut fastrand::Rng) -> Vec<(Fault, Duration)> {
    let count = args.faults;
    let lease = args.lease_seconds;
    let mut brokers = (0..Cluster::NODES).cycle();
    let coordinators = 0..COORDINATORS;
    let workers = COORDINATORS..COORDINATORS + WORKERS;
    let nodes = 0..COORDINATORS + WORKERS;
    let mut faults = Vec::new();
    while faults.len() < count as usize {
        let mut pick = |range: &Range<usize>| random.usize(range.clone());
        let mut round = [
            Fault::Kill(pick(&coordinators)),
            Fault::Kill(pick(&workers)),
            Fault::Freeze(pick(&coordinators)),
            Fault::Freeze(pick(&workers)),
            brokers
                .next()
                .filter(|_| args.cluster)
                .map_or(Fault::Restart(Service::RabbitMq), Fault::KillBrokerNode),
            Fault::Restart(Service::Postgres),
            Fault::Restart(Service::Redis),
            Fault::FlushRedis,
            Fault::CutLink(pick(&nodes), Service::ALL[pick(&(0..3))]),
            Fault::StallLink(pick(&nodes), Service::ALL[pick(&(0..3))]),
            Fault::DuplicateMessages,
        ];
        random.shuffle(&mut round);
        faults.extend(round.map(|fault| match fault {
            Fault::Freeze(_) | Fault::CutLink(..) | Fault::StallLink(..) => {
                (fault, lease.mul_f64(0.1 + 1.4 * random.f64()))
            }
            _ => (fault, Duration::from_secs_f64(0.5 + random.f64())),
        }));
    }
    faults.truncate(count as usize);
    faults
}

impl Fault {
    /// Injects the fault, and returns once it has been healed. `sent` is the number of calls sent
    /// so far.
    pub(super) async fn inject(
        self,
        duration: Duration,
        stack: &mut Stack,
        workload: &Workload,
        sent: usize,
    ) -> anyhow::Result<()> {
        match self {
            Self::Kill(node) => {
                stack.nodes[node].child.process.signal(Signal::KILL)?;
                sleep(duration).await;
                block_in_place(|| stack.nodes[node].child.restart())?;
            }
            Self::Freeze(node) => {
                stack.nodes[node].child.process.signal(Signal::STOP)?;
                sleep(duration).await;
                stack.nodes[node].child.process.signal(Signal::CONT)?;
            }
            Self::Restart(service) => {
                block_in_place(|| stack.services.kill(service));
                sleep(duration).await;
                block_in_place(|| stack.services.revive(service))?;
            }
            Self::KillBrokerNode(node) => {
                let cluster = stack.cluster.as_mut().context("the stack has no cluster")?;
                block_in_place(|| cluster.revive().map(|()| cluster.kill(node)))?;
                sleep(duration).await;
            }
            Self::FlushRedis => {
                let mut redis = redis::Client::open(stack.services.urls().redis.as_str())?
                    .get_multiplexed_async_connection()
                    .await?;
                redis::pipe()
                    .cmd("FLUSHALL")
                    .cmd("SCRIPT")
                    .arg("FLUSH")
                    .exec_async(&mut redis)
                    .await?;
            }
            Self::CutLink(node, service) | Self::StallLink(node, service) => {
                let proxy = &stack.nodes[node].proxies[service as usize];
                if matches!(self, Self::CutLink(..)) {
                    proxy.cut()
                } else {
                    proxy.stall()
                }
                sleep(duration).await;
                proxy.restore();
            }
            Self::DuplicateMessages => {
                let requests = futures::future::join_all(
                    (sent.saturating_sub(DUPLICATED_REQUESTS)..sent)
                        .map(|number| workload.send(number)),
                );
                tokio::join!(duplicate_work_messages(&stack.amqp_url, duration), requests).0?;
            }
        }
        Ok(())
    }
}

/// Publishes every work message a second time, until `duration` has passed.
async fn duplicate_work_messages(amqp_url: &str, duration: Duration) -> anyhow::Result<()> {
    let channel = response_recorder::open_channel(amqp_url).await?;
    let topology = Topology::default();
    let exclusive = QueueDeclareOptions {
        exclusive: true,
        ..Default::default()
    };
    let tap = channel
        .queue_declare("".into(), exclusive, FieldTable::default())
        .await?
        .name()
        .clone();
    for key in [true, false].map(|express| topology.work_queue("default", express)) {
        channel
            .queue_bind(
                tap.clone(),
                topology.work_exchange().into(),
                key.into(),
                Default::default(),
                FieldTable::default(),
            )
            .await?;
    }
    let no_ack = BasicConsumeOptions {
        no_ack: true,
        ..Default::default()
    };
    let messages = channel
        .basic_consume(tap, "".into(), no_ack, FieldTable::default())
        .await?;
    let mut messages = std::pin::pin!(messages.take_until(sleep(duration)));
    while let Some(message) = messages.next().await.transpose()? {
        if message.properties.app_id().is_none() {
            let properties = message.properties.with_app_id(DUPLICATE_APP_ID.into());
            channel
                .basic_publish(
                    message.exchange,
                    message.routing_key,
                    Default::default(),
                    &message.data,
                    properties,
                )
                .await?
                .await?;
        }
    }
    Ok(())
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |node: usize| match node.checked_sub(COORDINATORS) {
            None => format!("coordinator-{}", node + 1),
            Some(worker) => format!("worker-{}", worker + 1),
        };
        match *self {
            Self::Kill(node) => write!(formatter, "kill -9 {}", name(node)),
            Self::Freeze(node) => write!(formatter, "SIGSTOP {}", name(node)),
            Self::Restart(service) => write!(formatter, "kill -9 {service}"),
            Self::KillBrokerNode(node) => write!(formatter, "kill -9 RabbitMQ node {}", node + 1),
            Self::FlushRedis => write!(formatter, "empty Redis"),
            Self::CutLink(node, service) => write!(formatter, "cut {} from {service}", name(node)),
            Self::StallLink(node, service) => {
                write!(formatter, "stall the link from {} to {service}", name(node))
            }
            Self::DuplicateMessages => write!(formatter, "duplicate requests and work messages"),
        }
    }
}
