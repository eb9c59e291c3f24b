//! Registers new versions. The tools of a bundle are registered together, and a lone manifest is a
//! bundle of one.

use std::path::Path;

use semver::Version;
use toolbus_infra::catalog;
use toolbus_infra::crypto::vault::{Hash, sha256};
use toolbus_infra::postgres::tools::{self, NewVersion, Registration, SHARED_OWNER, ToolVersion};
use toolbus_infra::postgres::workers;
use toolbus_packages::PinnedEnvironment;
use toolbus_schemas::api::{Bundle, Registered, StorageKind};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::limits::MAX_DEFINITION_BYTES;
use toolbus_schemas::manifest::Program;
use toolbus_schemas::version::{self, ToolStatus};
use toolbus_schemas::{CallError, Code, Manifest, TenantId};
use uuid::Uuid;

use super::Registry;
use crate::access::unavailable;

const MAX_DEFINITION_WEIGHT: usize = 48 << 20;
/// Each failed try means that another registration of the same tool has succeeded.
const MAX_TRIES: u32 = 50;

/// What registering a bundle comes to, given the versions that exist.
#[derive(Default)]
struct Plan {
    outcomes: Vec<Registered>,
    new_versions: Vec<NewVersion>,
    replaced_drafts: Vec<Uuid>,
    /// A version whose pinned packages the new ones take over.
    pinned_like: Option<Uuid>,
}

impl Registry {
    pub(crate) async fn register(
        &self,
        owner: &TenantId,
        manifest: Manifest,
    ) -> Result<Registered, CallError> {
        Ok(self
            .register_bundle(owner, manifest.into())
            .await?
            .remove(0))
    }

    /// Returns one outcome for each of the bundle's tools, of which there must be at least one.
    pub(crate) async fn register_bundle(
        &self,
        owner: &TenantId,
        mut bundle: Bundle,
    ) -> Result<Vec<Registered>, CallError> {
        let store = &self.infra.store;
        self.complete_preset(owner, &mut bundle.tools[0]).await?;
        // A worker pins the shared code tools when it first runs one, so that a coordinator starts
        // without the network.
        let is_pinned_later = owner == SHARED_OWNER && bundle.tools[0].is_code_tool();
        let mut files = to_bytes(&std::mem::take(&mut bundle.files));
        let program = bundle.tools[0].run.program();
        // An image's tag moves, so what it names now is part of the content. Packages are resolved
        // only for a new version.
        let image = program.filter(|program| program.image.is_some());
        let mut pinned = self.environments.pin(image).await?;
        let files_hash = hash_with_image(&mut files, pinned.as_ref());
        for _ in 0..MAX_TRIES {
            let mut plan = Plan::default();
            for manifest in &bundle.tools {
                self.add_to_plan(&mut plan, owner, manifest, &files_hash, bundle.draft)
                    .await
                    .map_err(|error| error.with_detail("tool_id", manifest.tool_id.as_str()))?;
            }
            if plan.new_versions.is_empty() && plan.replaced_drafts.is_empty() {
                return Ok(plan.outcomes);
            }
            if !plan.new_versions.is_empty() {
                self.check_quota(owner, &files_hash, files.len()).await?;
                if pinned.is_none() && !is_pinned_later {
                    pinned = self.pin(program, plan.pinned_like).await?;
                }
            }
            let pinned_text = pinned
                .as_ref()
                .map(|pinned| serde_json::json!(pinned).to_string());
            let registration = Registration {
                owner,
                versions: &plan.new_versions,
                files: &files,
                files_hash: &files_hash,
                pinned: pinned_text.as_deref(),
                is_draft: bundle.draft,
                replaced: &plan.replaced_drafts,
            };
            if tools::insert(store, &registration)
                .await
                .map_err(unavailable)?
            {
                self.listings.expire_all();
                for new in &plan.new_versions {
                    self.infra
                        .catalog
                        .put_in_caches(new.id, &new.definition)
                        .await?;
                    let NewVersion {
                        tool_id, version, ..
                    } = new;
                    tracing::info!(owner = owner.as_str(), tool = tool_id, %version, "registered");
                }
                if !plan.replaced_drafts.is_empty() {
                    // If this fails, the sweeper deletes them.
                    let _ = tools::delete_replaced_drafts(store).await;
                }
                return Ok(plan.outcomes);
            }
        }
        Err(CallError::unavailable("the registry"))
    }

    async fn add_to_plan(
        &self,
        plan: &mut Plan,
        owner: &TenantId,
        manifest: &Manifest,
        files_hash: &Hash,
        is_draft: bool,
    ) -> Result<(), CallError> {
        let own = self.own_versions(owner, &manifest.tool_id).await?;
        let (drafts, lasting): (Vec<_>, Vec<_>) = own.iter().partition(|each| each.is_draft);
        let newest = lasting.iter().copied().max_by_key(|each| &each.version);
        let rival = match &manifest.version {
            Some(asked) => lasting
                .into_iter()
                .find(|each| each.version.cmp_precedence(asked).is_eq()),
            None => newest,
        };
        let active_draft = drafts
            .iter()
            .copied()
            .find(|each| is_draft && each.status == ToolStatus::Active);
        let mut same = None;
        for candidate in rival.into_iter().chain(active_draft) {
            if self.has_content(candidate, manifest, files_hash).await? {
                same = Some(candidate);
                break;
            }
        }
        let replaced = drafts
            .iter()
            .filter(|draft| same.is_none_or(|same| same.id != draft.id));
        plan.replaced_drafts.extend(replaced.map(|draft| draft.id));

        let (version, status) = match same {
            Some(same) => {
                plan.pinned_like = Some(same.id);
                (same.version.clone(), same.status)
            }
            None => {
                // Resolving packages takes seconds, which a draft cannot spare.
                if let Some(last) = active_draft.or(newest).filter(|_| is_draft)
                    && self.has_packages(last, manifest).await?
                {
                    plan.pinned_like = plan.pinned_like.or(Some(last.id));
                }
                let new =
                    new_version(manifest, choose_version(manifest, rival, newest, is_draft)?)?;
                let version = new.version.clone();
                plan.new_versions.push(new);
                (version, ToolStatus::Active)
            }
        };
        plan.outcomes.push(Registered {
            tool_id: manifest.tool_id.to_string(),
            version,
            status,
            created: same.is_none(),
            warnings: self.refused_mounts(manifest).await?,
        });
        Ok(())
    }

    async fn has_content(
        &self,
        version: &ToolVersion,
        manifest: &Manifest,
        files_hash: &Hash,
    ) -> Result<bool, CallError> {
        Ok(version.status != ToolStatus::Removed
            && version.files_hash == *files_hash
            && self.definition(version).await?.manifest.canonical_content()
                == manifest.canonical_content())
    }

    async fn has_packages(
        &self,
        version: &ToolVersion,
        manifest: &Manifest,
    ) -> Result<bool, CallError> {
        let stored = self.definition(version).await?;
        let [theirs, ours] = [&stored.manifest, manifest].map(|each| {
            let program = each.run.program().filter(|program| program.image.is_none());
            program.and_then(|program| toolbus_packages::required_packages(program).ok())
        });
        Ok(theirs == ours)
    }

    async fn pin(
        &self,
        program: Option<&Program>,
        like: Option<Uuid>,
    ) -> Result<Option<PinnedEnvironment>, CallError> {
        if let Some(id) = like {
            let stored = tools::pinned(&self.infra.store, id)
                .await
                .map_err(unavailable)?;
            if stored.is_some() {
                return Ok(stored);
            }
        }
        self.environments.pin(program).await
    }

    async fn check_quota(
        &self,
        owner: &TenantId,
        files_hash: &Hash,
        bytes: usize,
    ) -> Result<(), CallError> {
        let is_stored = tools::has_files(&self.infra.store, owner, files_hash);
        if owner == SHARED_OWNER || is_stored.await.map_err(unavailable)? {
            return Ok(());
        }
        let checked = self
            .infra
            .quotas
            .check(owner, StorageKind::ToolFiles, bytes);
        checked.await.map_err(unavailable)?
    }

    /// Returns a warning for each mount that a running worker of the tool's pool would refuse.
    async fn refused_mounts(&self, manifest: &Manifest) -> Result<Vec<String>, CallError> {
        let mounts = &manifest.permissions.filesystem;
        if mounts.is_empty() {
            return Ok(Vec::new());
        }
        let pool = &manifest.pool;
        let workers = workers::allowed_paths(&self.infra.store, pool);
        let workers = workers.await.map_err(unavailable)?;
        let is_refused = |path: &&String| {
            let allows =
                |roots: &[String]| roots.iter().any(|root| Path::new(path).starts_with(root));
            workers.iter().any(|(roots,)| !allows(roots))
        };
        let warning = |path| {
            format!(
                "a worker of the pool `{pool}` does not allow the mount {path}, so calls will get \
                 E3203 (mount not allowed). Restart `toolbus dev` or the worker with \
                 `--allow-paths {path}`, or add the path to its TOOLBUS_ALLOW_PATHS"
            )
        };
        let paths = mounts.iter().map(|mount| &mount.path);
        Ok(paths.filter(is_refused).map(warning).collect())
    }
}

/// The image's id is appended in place and then removed, since a copy of the files may be large.
fn hash_with_image(files: &mut Vec<u8>, image: Option<&PinnedEnvironment>) -> Hash {
    let length = files.len();
    files.extend(image.map(PinnedEnvironment::id).unwrap_or_default().bytes());
    let hash = sha256(files);
    files.truncate(length);
    hash
}

/// `rival` is the version that the manifest names, or else the newest. Neither is a draft.
fn choose_version(
    manifest: &Manifest,
    rival: Option<&ToolVersion>,
    newest: Option<&ToolVersion>,
    is_draft: bool,
) -> Result<Version, CallError> {
    let next = newest.map_or(Version::new(1, 0, 0), |newest| next_patch(&newest.version));
    match (manifest.version.clone(), rival) {
        (asked, _) if is_draft => {
            let higher = asked.filter(|asked| *asked > next);
            Ok(version::draft_of(
                &higher.unwrap_or(next),
                fastrand::u32(..),
            ))
        }
        (None, _) => Ok(next),
        (Some(asked), None) => Ok(asked),
        (
            Some(_),
            Some(ToolVersion {
                version, tool_id, ..
            }),
        ) => {
            let problem = format!(
                "{version} of {tool_id} is taken, and a version never changes: raise it or leave \
                 it out"
            );
            Err(CallError::for_field(
                Code::VERSION_EXISTS,
                "version",
                problem,
            ))
        }
    }
}

fn next_patch(last: &Version) -> Version {
    Version::new(
        last.major,
        last.minor,
        last.patch.saturating_add(last.pre.is_empty().into()),
    )
}

fn new_version(manifest: &Manifest, version: Version) -> Result<NewVersion, CallError> {
    let versioned = Manifest {
        version: Some(version.clone()),
        ..manifest.clone()
    };
    let definition = serde_json::json!(versioned).to_string();
    if definition.len() > MAX_DEFINITION_BYTES {
        return Err(CallError::new(
            Code::TOO_LARGE,
            "apart from its files, a manifest may hold 1 MiB",
        ));
    }
    if catalog::estimate_memory_bytes(&definition) > MAX_DEFINITION_WEIGHT {
        let message = "the manifest has too many parts: it may have about 150,000 values, or \
            15,000 expressions";
        return Err(
            CallError::new(Code::TOO_LARGE, message).with_detail("limit", "definition_memory")
        );
    }
    Ok(NewVersion {
        id: Uuid::now_v7(),
        tool_id: manifest.tool_id.to_string(),
        version,
        definition,
        server: manifest.server_name().map(str::to_owned),
    })
}
