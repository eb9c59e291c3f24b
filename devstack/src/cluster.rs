//! A cluster of three RabbitMQ nodes, for testing what happens when one is lost.

use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;

use crate::service::LaunchContext;
use crate::service::rabbitmq::Node;
use crate::{Port, Result, Services, SupervisedProcess, files};

const NODE_NAMES: [&str; Cluster::NODES] = [
    "toolbus-1@localhost",
    "toolbus-2@localhost",
    "toolbus-3@localhost",
];

/// A cluster that is separate from the services' own broker, but has the same user and password.
/// Dropping it kills the nodes.
pub struct Cluster {
    context: Arc<LaunchContext>,
    nodes: Vec<ClusterMember>,
    epmd_port: Port,
    epmd: Option<SupervisedProcess>,
}

struct ClusterMember {
    server: Option<SupervisedProcess>,
    amqp: Port,
    distribution: Port,
}

impl Cluster {
    pub const NODES: usize = 3;

    pub fn start(services: &Services) -> Result<Self> {
        let member = |_| {
            Ok(ClusterMember {
                server: None,
                amqp: Port::reserve()?,
                distribution: Port::reserve()?,
            })
        };
        let nodes = (0..Self::NODES).map(member).collect::<Result<_>>()?;
        let mut cluster = Self {
            context: Arc::clone(services.context()),
            nodes,
            epmd_port: Port::reserve()?,
            epmd: None,
        };
        for index in 0..Self::NODES {
            files::create_private_dir(&cluster.node(index).data)?;
        }
        cluster.epmd = Some(cluster.node(0).start_epmd()?);
        cluster.revive()?;
        for index in 1..Self::NODES {
            cluster
                .node(index)
                .rabbitmqctl(&["join_cluster", NODE_NAMES[0]])?;
        }
        Ok(cluster)
    }

    pub fn ports(&self) -> Vec<u16> {
        self.nodes
            .iter()
            .map(|member| member.amqp.number())
            .collect()
    }

    /// Sends `SIGKILL` to one node, and returns when it is gone.
    pub fn kill(&mut self, index: usize) {
        if let Some(server) = self.nodes[index].server.take() {
            server.stop_with(Signal::KILL, Duration::ZERO);
        }
    }

    /// Starts each node that is down, and returns once all answer.
    pub fn revive(&mut self) -> Result<()> {
        for index in 0..Self::NODES {
            if self.nodes[index].server.is_none() {
                self.nodes[index].server = Some(self.node(index).start()?);
            }
        }
        Ok(())
    }

    fn node(&self, index: usize) -> Node<'_> {
        let id = format!("rabbitmq-{}", index + 1);
        Node {
            context: &self.context,
            name: NODE_NAMES[index],
            data: self.context.stack_dir.services_dir().join(&id),
            log: self.context.stack_dir.log_file(&id),
            amqp: &self.nodes[index].amqp,
            distribution: &self.nodes[index].distribution,
            epmd: &self.epmd_port,
        }
    }
}
