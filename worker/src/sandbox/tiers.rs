//! Which tiers this host offers, found by running a program in each, and which of them a tool gets.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use toolbus_sandbox_runner::Runner;
use toolbus_sandbox_runner::protocol::{Enforcement, SetupFailure, Tier};
use toolbus_schemas::CallError;
use toolbus_schemas::manifest::Isolation;

use super::SandboxConfig;
use super::ending::setup_error;

/// A tier that works here.
#[derive(Clone, Debug)]
pub struct AvailableTier {
    pub isolation: Isolation,
    pub enforcement: Enforcement,
    pub(super) tier: Tier,
}

type ProbeResult = Result<AvailableTier, SetupFailure>;

pub struct Tiers {
    min_isolation: Isolation,
    runsc: PathBuf,
    runner: Result<Runner, SetupFailure>,
    /// The probe result for each tier, weakest first. A tier is probed when it is first needed.
    probed: [OnceLock<ProbeResult>; 4],
}

impl Tiers {
    pub(super) fn probe(executable: &Path, config: &SandboxConfig) -> Self {
        let runner = Runner::start(executable).map_err(|error| SetupFailure::Sandbox {
            cause: format!("the sandbox runner did not start: {error}"),
            remedy: "Make $TMPDIR writable.".into(),
        });
        let tiers = Self {
            min_isolation: config.min_isolation,
            runsc: config.runsc.clone(),
            runner,
            probed: Default::default(),
        };
        match (
            tiers.choose(None),
            tiers.probed[Isolation::Namespaces as usize].get(),
        ) {
            (Err(error), _) => tracing::error!(%error, "sandboxed tools will be refused"),
            (Ok(available), Some(Err(why))) => {
                tracing::warn!(%why, "falling back to the tier `{}`", available.isolation)
            }
            (Ok(_), _) => {}
        }
        tiers
    }

    /// Returns the tier for a tool that asks for at least `asked`. That is `gvisor` only if the
    /// tool or the operator asks for it.
    pub fn choose(&self, asked: Option<Isolation>) -> Result<AvailableTier, CallError> {
        let minimum = asked.unwrap_or(Isolation::None).max(self.min_isolation);
        let best = self.availability(minimum.max(Isolation::Namespaces));
        let weaker = [Isolation::Landlock, Isolation::None]
            .into_iter()
            .filter(|tier| *tier >= minimum);
        best.or_else(|why| {
            weaker
                .into_iter()
                .find_map(|tier| self.availability(tier).ok())
                .ok_or(why)
        })
        .map_err(|why| setup_error(why).with_detail("isolation", minimum.as_str()))
    }

    /// Returns whether a tier works on this host, whether or not the settings allow its use.
    pub fn availability(&self, isolation: Isolation) -> ProbeResult {
        let probe = || {
            let tier = match isolation {
                Isolation::None => Tier::None,
                _ if cfg!(not(target_os = "linux")) => {
                    let remedy =
                        "To run tools with no sandbox at all, set TOOLBUS_MIN_ISOLATION=none."
                            .into();
                    return Err(SetupFailure::Sandbox {
                        cause: "sandboxes need Linux".into(),
                        remedy,
                    });
                }
                Isolation::Landlock => Tier::Landlock {
                    newest_version: u8::MAX,
                },
                Isolation::Namespaces => Tier::Namespaces,
                Isolation::Gvisor => Tier::Gvisor {
                    runsc: find_runsc(&self.runsc)?,
                },
            };
            let enforcement = self
                .runner
                .as_ref()
                .map_err(Clone::clone)?
                .probe(&tier)?
                .enforcement;
            Ok(AvailableTier {
                isolation,
                enforcement,
                tier,
            })
        };
        let known = &self.probed[isolation as usize];
        known
            .get()
            .unwrap_or_else(|| tokio::task::block_in_place(|| known.get_or_init(probe)))
            .clone()
    }

    pub(super) fn runner(&self) -> Result<&Runner, CallError> {
        self.runner.as_ref().map_err(|why| setup_error(why.clone()))
    }
}

fn find_runsc(name: &Path) -> Result<PathBuf, SetupFailure> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let found =
        std::env::split_paths(&folders).find_map(|folder| folder.join(name).canonicalize().ok());
    found.ok_or_else(|| SetupFailure::Sandbox {
        cause: format!(
            "the tier `gvisor` needs `{}`, which was not found",
            name.display()
        ),
        remedy: "Install gVisor (Debian's package is runsc), or set TOOLBUS_RUNSC to its path."
            .into(),
    })
}
