//! A tool's packages or image: pinned when it is registered, and installed by each worker that runs
//! it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use toolbus_schemas::manifest::Program;
use toolbus_schemas::network::{self, PrivateRule};
use toolbus_schemas::{CallError, Code};

use crate::{Cache, DialRule, Environment, EnvironmentSpec, Error, PinnedEnvironment};

/// The limit is low because each resolution holds a channel's index in memory.
const PIN_CONCURRENCY: usize = 2;
const PIN_TIMEOUT: Duration = Duration::from_secs(840);

#[derive(Clone)]
pub struct Environments {
    pub cache: Cache,
    may_dial: DialRule,
    /// An image's archive must lie beneath one of these.
    allow_paths: Vec<PathBuf>,
    pin_permits: Arc<Semaphore>,
}

impl Environments {
    pub fn new(allow_paths: Vec<PathBuf>, allow_private: Vec<PrivateRule>) -> Self {
        let may_dial: DialRule =
            Arc::new(move |host, address| network::may_dial(&allow_private, host, address));
        Self {
            cache: Cache::per_user(),
            may_dial,
            allow_paths,
            pin_permits: Semaphore::new(PIN_CONCURRENCY).into(),
        }
    }

    /// Resolves a program's packages or image to exact versions. Returns `None` if there is no
    /// program, or if it asks for neither.
    pub async fn pin(
        &self,
        program: Option<&Program>,
    ) -> Result<Option<PinnedEnvironment>, CallError> {
        let Some(program) = program.filter(|program| program.has_environment()) else {
            return Ok(None);
        };
        let packages = crate::required_packages(program)?;
        let (field, spec) = match program.image.as_deref() {
            None => ("run.packages", EnvironmentSpec::Packages(&packages)),
            Some(path) if path.starts_with('/') => (
                "run.image",
                EnvironmentSpec::ImageArchive(self.check_archive_path(path)?),
            ),
            Some(image) => ("run.image", EnvironmentSpec::Image(image)),
        };
        let pin = async {
            let _permit = self.pin_permits.acquire().await;
            self.cache.pin_environment(spec, &self.may_dial).await
        };
        let timed_out = |_| {
            CallError::for_field(
                Code::UNAVAILABLE,
                field,
                "took too long to resolve: try again",
            )
        };
        let pinned = tokio::time::timeout(PIN_TIMEOUT, pin)
            .await
            .map_err(timed_out)?;
        pinned.map(Some).map_err(|error| {
            let code = if error.is_transient() {
                Code::UNAVAILABLE
            } else {
                Code::INVALID_MANIFEST
            };
            network_denied_error(&error).unwrap_or_else(|| {
                CallError::for_field(
                    code,
                    field,
                    format!("cannot be resolved: {}", error.message_with_causes()),
                )
            })
        })
    }

    pub async fn install(
        &self,
        program: &Program,
        pinned: &PinnedEnvironment,
    ) -> Result<Environment, CallError> {
        if let Some(image) = &program.image
            && image.starts_with('/')
        {
            self.check_archive_path(image)?;
        }
        self.cache
            .ensure_environment(pinned, &self.may_dial)
            .await
            .map_err(|error| {
                let message = format!(
                    "the worker cannot install the tool's packages or image: {}",
                    error.message_with_causes()
                );
                network_denied_error(&error).unwrap_or(CallError {
                    retryable: error.is_transient(),
                    ..CallError::new(Code::NO_SANDBOX, message)
                })
            })
    }

    fn check_archive_path<'a>(&self, archive: &'a str) -> Result<&'a Path, CallError> {
        let is_beneath = |real: PathBuf| {
            self.allow_paths
                .iter()
                .flat_map(std::fs::canonicalize)
                .any(|root| real.starts_with(root))
        };
        if Path::new(archive).canonicalize().is_ok_and(is_beneath) {
            return Ok(Path::new(archive));
        }
        Err(CallError::for_field(
            Code::FILESYSTEM_DENIED,
            "run.image",
            format!("names {archive}, which is not a file beneath TOOLBUS_ALLOW_PATHS"),
        ))
    }
}

fn network_denied_error(error: &Error) -> Option<CallError> {
    let problem = format!(
        "is at an address that TOOLBUS_ALLOW_PRIVATE does not list: {}",
        error.message_with_causes()
    );
    error
        .is_denied()
        .then(|| CallError::for_field(Code::NETWORK_DENIED, "run.image", problem))
}
