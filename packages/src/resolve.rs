//! Turns requests such as `python=3.12` into a lock. Reads the channel's index and installs
//! nothing.

use std::path::Path;
use std::time::Duration;

use rattler::package_cache::PackageCache;
use rattler_conda_types::{MatchSpec, ParseStrictness, Subdir};
use rattler_repodata_gateway::{Gateway, RepoData};
use rattler_solve::{SolverImpl, SolverTask, resolvo};
use rattler_virtual_packages::{VirtualPackageOverrides, VirtualPackages};

use crate::{Error, Lockfile, Result, channel};

const SOLVER_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) async fn resolve(
    specs: &[&str],
    index_dir: &Path,
    packages: PackageCache,
) -> Result<Lockfile> {
    let specs = specs
        .iter()
        .map(|spec| parse(spec))
        .collect::<Result<Vec<_>>>()?;
    let gateway = Gateway::builder()
        .with_client(channel::client().map_err(|error| Error::Index(error.into()))?)
        .with_cache_dir(index_dir)
        .with_package_cache(packages)
        .finish();
    let candidates = gateway
        .query(
            [channel::conda_forge()],
            [platform()?, Subdir::NoArch],
            specs.clone(),
        )
        .recursive(true)
        .execute()
        .await
        .map_err(|error| Error::Index(error.into()))?;
    tokio::task::spawn_blocking(move || solve(specs, &candidates))
        .await
        .map_err(|error| Error::Index(error.into()))?
}

pub(crate) fn platform() -> Result<Subdir> {
    Subdir::current()
        .ok_or_else(|| Error::UnsupportedSystem("conda-forge does not know this platform".into()))
}

pub(crate) fn parse(spec: &str) -> Result<MatchSpec> {
    let refuse = |reason: String| Error::BadSpec {
        spec: spec.to_owned(),
        reason,
    };
    let parsed = MatchSpec::from_str(spec, ParseStrictness::Lenient)
        .map_err(|error| refuse(error.to_string()))?;
    if parsed.url.is_some() || parsed.channel.is_some() {
        return Err(refuse(
            "give a name and a version, without a channel or an address".to_owned(),
        ));
    }
    Ok(parsed)
}

fn solve(specs: Vec<MatchSpec>, candidates: &[RepoData]) -> Result<Lockfile> {
    let system = VirtualPackages::detect(&VirtualPackageOverrides::default(), None)
        .map_err(|error| Error::UnsupportedSystem(error.into()))?;
    let task = SolverTask {
        specs,
        virtual_packages: system.into_generic_virtual_packages().collect(),
        timeout: Some(SOLVER_TIMEOUT),
        ..candidates.iter().collect::<SolverTask<_>>()
    };
    let solution = resolvo::Solver
        .solve(task)
        .map_err(|error| Error::Unsatisfiable(error.to_string()))?;
    Lockfile::try_from(solution.records)
}
