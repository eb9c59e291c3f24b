//! A tool's packages or image: pinned when it is registered, and installed by each worker that runs it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use toolbus_schemas::manifest::Program;
use toolbus_schemas::network::{self, PrivateRule};
use toolbus_schemas::{CallError, Code};

use crate::{Cache, DialRule, Environment, Error, Pinned, Wanted};

/// The limit is low because each resolution holds a channel's index in memory.
const PINS_AT_ONCE: usize = 2;
const PIN_DEADLINE: Duration = Duration::from_secs(840);

#[derive(Clone)]
pub struct Environments {
    pub cache: Cache,
    may_dial: DialRule,
    /// An image's archive must lie beneath one of these.
    allow_paths: Vec<PathBuf>,
    pinning: Arc<Semaphore>,
}

impl Environments {
    pub fn new(allow_paths: Vec<PathBuf>, allow_private: Vec<PrivateRule>) -> Self {
        let may_dial: DialRule = Arc::new(move |host, address| network::may_dial(&allow_private, host, address));
        Self { cache: Cache::per_user(), may_dial, allow_paths, pinning: Semaphore::new(PINS_AT_ONCE).into() }
    }

    /// Resolves a program's packages or image to exact versions. Returns `None` if there is no program, or if it asks for neither.
    pub async fn pin(&self, program: Option<&Program>) -> Result<Option<Pinned>, CallError> {
        let (field, wanted) = match program.map(|program| (program.image.as_deref(), &program.packages[..])) {
            None | Some((None, [])) => return Ok(None),
            Some((None, packages)) => ("run.packages", Wanted::Packages(packages)),
            Some((Some(path), _)) if path.starts_with('/') => ("run.image", Wanted::ImageArchive(self.allowed(path)?)),
            Some((Some(image), _)) => ("run.image", Wanted::Image(image)),
        };
        let pin = async {
            let _turn = self.pinning.acquire().await;
            self.cache.pin_environment(wanted, &self.may_dial).await
        };
        let late = |_| CallError::at(Code::UNAVAILABLE, field, "took too long to resolve: try again");
        let pinned = tokio::time::timeout(PIN_DEADLINE, pin).await.map_err(late)?;
        pinned.map(Some).map_err(|error| {
            let code = if error.may_pass() { Code::UNAVAILABLE } else { Code::INVALID_MANIFEST };
            denial(&error)
                .unwrap_or_else(|| CallError::at(code, field, format!("cannot be resolved: {}", error.chain())))
        })
    }

    pub async fn install(&self, program: &Program, pinned: &Pinned) -> Result<Environment, CallError> {
        program.image.as_deref().filter(|image| image.starts_with('/')).map(|path| self.allowed(path)).transpose()?;
        self.cache.environment(pinned, &self.may_dial).await.map_err(|error| {
            let message = format!("the worker cannot install the tool's packages or image: {}", error.chain());
            denial(&error)
                .unwrap_or(CallError { retryable: error.may_pass(), ..CallError::new(Code::NO_SANDBOX, message) })
        })
    }

    fn allowed<'a>(&self, archive: &'a str) -> Result<&'a Path, CallError> {
        let is_beneath =
            |real: PathBuf| self.allow_paths.iter().flat_map(std::fs::canonicalize).any(|root| real.starts_with(root));
        if Path::new(archive).canonicalize().is_ok_and(is_beneath) {
            return Ok(Path::new(archive));
        }
        Err(CallError::at(
            Code::FILESYSTEM_DENIED,
            "run.image",
            format!("names {archive}, which is not a file beneath TOOLBUS_ALLOW_PATHS"),
        ))
    }
}

fn denial(error: &Error) -> Option<CallError> {
    let problem = format!("is at an address that TOOLBUS_ALLOW_PRIVATE does not list: {}", error.chain());
    error.is_denied().then(|| CallError::at(Code::NETWORK_DENIED, "run.image", problem))
}
