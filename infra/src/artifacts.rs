//! Stores files by tenant and content hash.
//!
//! PostgreSQL has a row for every artifact, and also holds its content unless an S3 bucket is
//! configured. Either way the content is encrypted, one part at a time.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;
use toolbus_schemas::api::StorageKind;
use toolbus_schemas::artifact::{
    self, Artifact, ArtifactInput, JSON_RESULT_NAME, TEXT_RESULT_NAME,
};
use toolbus_schemas::limits::{MAX_INPUT_BYTES, MIB};
use toolbus_schemas::{CallError, Code, Json, TenantId};
use uuid::Uuid;

use crate::BadSetting;
use crate::crypto::vault::{DecryptionError, SEAL_OVERHEAD_BYTES, sha256};
use crate::postgres::{Execution, Store, StoreError, StoredCall, artifacts as rows};
use crate::quota::Quotas;

pub use crate::postgres::artifacts::{ArtifactReader, StoredArtifact};

/// Content is written and read in parts of this size. Existing artifacts are stored in such parts,
/// so the size cannot change.
const PART_BYTES: usize = 2 * MIB;
/// The time allowed to transfer one object. It is long because a caller may be reading slowly.
const TRANSFER_TIMEOUT: &str = "120s";

type PartStream = stream::BoxStream<'static, Result<Bytes, ArtifactError>>;

/// Where new artifacts are stored, and for how long.
#[derive(Clone)]
pub struct ArtifactStoreConfig {
    lifetime: Duration,
    bucket: Option<Arc<(AmazonS3, Path)>>,
}

impl ArtifactStoreConfig {
    /// `url` is `s3://BUCKET/PREFIX`, or `None` to store content in PostgreSQL. The bucket's
    /// endpoint, region and keys come from the usual `AWS_*` variables.
    pub fn new(url: Option<&str>, lifetime: Duration) -> Result<Self, BadSetting> {
        let bad = |problem: String| BadSetting {
            variable: "TOOLBUS_ARTIFACT_URL",
            problem,
        };
        let open = |url: &str| {
            let location = url
                .strip_prefix("s3://")
                .filter(|location| !location.is_empty());
            let location =
                location.ok_or_else(|| bad("must look like s3://BUCKET/PREFIX".into()))?;
            let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
            let retry = RetryConfig {
                max_retries: 3,
                retry_timeout: Duration::from_secs(10),
                ..RetryConfig::default()
            };
            let built = AmazonS3Builder::from_env()
                .with_bucket_name(bucket)
                .with_retry(retry)
                .with_config(
                    AmazonS3ConfigKey::Client(ClientConfigKey::Timeout),
                    TRANSFER_TIMEOUT,
                )
                .build();
            Ok(Arc::new((
                built.map_err(|error| bad(format!("cannot be used: {error}")))?,
                Path::from(prefix),
            )))
        };
        Ok(Self {
            lifetime,
            bucket: url.filter(|url| !url.is_empty()).map(open).transpose()?,
        })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ArtifactError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the bucket: {0}")]
    Bucket(#[from] object_store::Error),
    #[error("the artifact is in a bucket, and TOOLBUS_ARTIFACT_URL is not set")]
    NoBucket,
    #[error("the bucket: {0}")]
    TransferInterrupted(#[from] std::io::Error),
    #[error(transparent)]
    Damaged(#[from] DecryptionError),
    #[error(transparent)]
    OverQuota(CallError),
}

impl From<ArtifactError> for CallError {
    fn from(error: ArtifactError) -> Self {
        if let ArtifactError::OverQuota(error) = error {
            return error;
        }
        tracing::warn!(%error, "artifacts cannot be reached");
        Self::unavailable(if matches!(error, ArtifactError::Store(_)) {
            "PostgreSQL"
        } else {
            "the artifact store"
        })
    }
}

/// Where an artifact comes from, which decides who may read it and how long it is kept.
#[derive(Clone, Copy)]
pub enum ArtifactOrigin<'a> {
    /// An upload by the tenant with this id.
    Upload(&'a TenantId),
    /// A file that a tool wrote. The whole tenant may read it, unless the call is sensitive.
    File(&'a Execution, &'a StoredCall),
    /// A call's result. It has the same readers and the same retention as the call.
    Result(&'a Execution, &'a StoredCall),
}

/// A call's result in the form of a file: a string as plain text, and anything else as JSON.
pub struct ResultFile {
    pub name: &'static str,
    pub media_type: &'static str,
    pub content: Vec<u8>,
}

impl ResultFile {
    pub fn from_result(result: &Json) -> Self {
        match tokio::task::block_in_place(|| result.parse::<String>()) {
            Ok(text) => Self {
                name: TEXT_RESULT_NAME,
                media_type: "text/plain",
                content: text.into_bytes(),
            },
            Err(_) => Self {
                name: JSON_RESULT_NAME,
                media_type: "application/json",
                content: result.as_str().into(),
            },
        }
    }
}

#[derive(Clone)]
pub struct Artifacts {
    store: Store,
    config: ArtifactStoreConfig,
    quotas: Quotas,
}

impl Artifacts {
    pub(crate) fn new(store: Store, config: ArtifactStoreConfig, quotas: Quotas) -> Self {
        Self {
            store,
            config,
            quotas,
        }
    }

    /// Reads a result that was too large for its response.
    pub async fn read_result(
        &self,
        reader: ArtifactReader<'_>,
        artifact: &Artifact,
    ) -> Result<Option<Json>, ArtifactError> {
        let found = self.read_whole(reader, &artifact.id).await?;
        let read = |(_, content)| {
            let text = String::from_utf8(content).ok()?;
            if artifact.name.as_deref() == Some(TEXT_RESULT_NAME) {
                Json::of(&text).ok()
            } else {
                text.parse().ok()
            }
        };
        Ok(tokio::task::block_in_place(|| found.and_then(read)))
    }

    /// Stores `content`. If the tenant already has a tenant-wide copy, that copy's lifetime is
    /// extended instead. Content that is restricted to one call is always stored as a new copy.
    pub async fn put(
        &self,
        origin: ArtifactOrigin<'_>,
        media_type: &str,
        content: Bytes,
    ) -> Result<Artifact, ArtifactError> {
        let store = &self.store;
        let hashed = content.clone();
        let id = tokio::task::spawn_blocking(move || hex::encode(sha256(&hashed)))
            .await
            .map_err(|_| StoreError::Unavailable)?;
        let (tenant_id, owner) = match origin {
            ArtifactOrigin::Upload(tenant_id) => (tenant_id, None),
            ArtifactOrigin::File(execution, call) if !call.is_sensitive() => {
                (&execution.tenant_id, None)
            }
            ArtifactOrigin::File(execution, call) | ArtifactOrigin::Result(execution, call) => (
                &execution.tenant_id,
                Some((execution.id, call.is_sensitive())),
            ),
        };
        let lifetime = match origin {
            ArtifactOrigin::Result(_, call) => {
                Duration::from_hours(24 * call.retention_days.max(1))
            }
            ArtifactOrigin::Upload(_) | ArtifactOrigin::File(..) => self.config.lifetime,
        };
        let mut existing = None;
        if owner.is_none()
            && let Some(found) = self.find(ArtifactReader::anonymous(tenant_id), &id).await?
            && found.execution_id.is_none()
        {
            existing = rows::extend_lifetime(store, &[found.copy], lifetime)
                .await?
                .pop();
        }
        let stored = match existing {
            Some(stored) => stored,
            None => {
                let new = StoredArtifact {
                    copy: Uuid::now_v7(),
                    tenant_id: tenant_id.clone(),
                    id,
                    bytes: content.len() as i64,
                    media_type: media_type.to_owned(),
                    in_bucket: self.config.bucket.is_some(),
                    execution_id: owner.map(|(execution_id, _)| execution_id),
                    holds_result: matches!(origin, ArtifactOrigin::Result(..)),
                    is_sensitive: owner.is_some_and(|(_, is_sensitive)| is_sensitive),
                    expires_at: Default::default(),
                    is_usable: true,
                };
                rows::insert_incomplete(store, &new).await?;
                // Check the quota only now that the row is counted, so that concurrent uploads
                // cannot all find the same free space.
                if let Err(refusal) = self
                    .quotas
                    .check(tenant_id, StorageKind::Artifacts, 0)
                    .await?
                {
                    rows::delete(store, new.copy).await?;
                    return Err(ArtifactError::OverQuota(refusal));
                }
                self.write(&new, &content).await?;
                metrics::counter!("toolbus_artifact_bytes_total").increment(content.len() as u64);
                rows::mark_complete(store, new.copy, lifetime).await?
            }
        };
        Ok(Artifact {
            id: stored.id,
            name: None,
            media_type: media_type.to_owned(),
            bytes: content.len() as u64,
            preview: artifact::preview(&content),
            expires_at: stored.expires_at,
            metadata: None,
        })
    }

    /// Finds the best copy of an artifact for `reader`. A copy with `is_usable` false belongs to
    /// somebody else's call, and the caller must then check the reader's access to that call.
    pub async fn find(
        &self,
        reader: ArtifactReader<'_>,
        id: &str,
    ) -> Result<Option<StoredArtifact>, ArtifactError> {
        Ok(rows::find(&self.store, reader, &[id]).await?.pop())
    }

    /// Checks that a call may use its input artifacts, and extends their lifetime so that they
    /// outlast its time in the queue. Returns whether any of them is sensitive.
    pub async fn retain_inputs(
        &self,
        reader: ArtifactReader<'_>,
        inputs: &[ArtifactInput],
    ) -> Result<bool, CallError> {
        if inputs.is_empty() {
            return Ok(false);
        }
        let ids: Vec<_> = inputs.iter().map(|input| input.id.as_str()).collect();
        let found = rows::find(&self.store, reader, &ids)
            .await
            .map_err(ArtifactError::from)?;
        let bytes = |id: &&str| {
            let usable = found
                .iter()
                .find(|stored| stored.id == *id && stored.is_usable);
            usable
                .map(|stored| stored.bytes)
                .ok_or_else(|| artifact::not_found(id))
        };
        if ids.iter().map(bytes).sum::<Result<i64, _>>()? > MAX_INPUT_BYTES as i64 {
            return Err(CallError::for_field(
                Code::TOO_LARGE,
                "parameters",
                format!("name over {} MiB of artifacts", MAX_INPUT_BYTES / MIB),
            ));
        }
        let copies: Vec<_> = found.iter().map(|stored| stored.copy).collect();
        rows::extend_lifetime(&self.store, &copies, self.config.lifetime)
            .await
            .map_err(ArtifactError::from)?;
        Ok(found.iter().any(|stored| stored.is_sensitive))
    }

    /// Returns the media type and the whole content of an artifact that `reader` may use.
    pub async fn read_whole(
        &self,
        reader: ArtifactReader<'_>,
        id: &str,
    ) -> Result<Option<(String, Vec<u8>)>, ArtifactError> {
        let Some(stored) = self
            .find(reader, id)
            .await?
            .filter(|stored| stored.is_usable)
        else {
            return Ok(None);
        };
        let media_type = stored.media_type.clone();
        Ok(Some((
            media_type,
            self.read(stored).try_collect::<Vec<_>>().await?.concat(),
        )))
    }

    /// Streams an artifact's decrypted content.
    pub fn read(
        &self,
        stored: StoredArtifact,
    ) -> impl Stream<Item = Result<Bytes, ArtifactError>> + Send + use<> {
        let artifacts = self.clone();
        stream::once(async move { artifacts.open_parts(stored).await }).try_flatten()
    }

    /// Deletes one batch of expired artifacts, and returns how many it deleted.
    pub async fn delete_expired(&self) -> Result<usize, ArtifactError> {
        let expired = rows::expired(&self.store, self.config.bucket.is_some()).await?;
        for stored in &expired {
            if let Some((bucket, path)) = self.bucket_location(stored)? {
                match bucket.delete(&path).await {
                    Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            rows::delete(&self.store, stored.copy).await?;
        }
        Ok(expired.len())
    }

    async fn write(&self, new: &StoredArtifact, content: &Bytes) -> Result<(), ArtifactError> {
        let seal = |(number, part): (usize, &[u8])| {
            self.store
                .vault
                .seal(&encryption_context(new, number), part.to_vec())
        };
        let parts = content.chunks(PART_BYTES).enumerate().map(seal);
        if let Some((bucket, path)) = self.bucket_location(new)? {
            return Ok(bucket
                .put(&path, parts.map(Bytes::from).collect())
                .await
                .map(drop)?);
        }
        for (number, part) in (0..).zip(parts) {
            rows::put_part(&self.store, new.copy, number, &part).await?;
        }
        Ok(())
    }

    async fn open_parts(self, stored: StoredArtifact) -> Result<PartStream, ArtifactError> {
        let store = self.store.clone();
        let count = (stored.bytes as usize).div_ceil(PART_BYTES);
        let parts: PartStream = match self.bucket_location(&stored)? {
            // Read the object in one request, since not every object store serves ranges.
            Some((bucket, path)) => {
                let size = PART_BYTES + SEAL_OVERHEAD_BYTES;
                let object = StreamReader::new(
                    bucket
                        .get(&path)
                        .await?
                        .into_stream()
                        .map_err(std::io::Error::other),
                );
                let next = move |mut object: StreamReader<_, _>| async move {
                    let mut part = Vec::new();
                    (&mut object)
                        .take(size as u64)
                        .read_to_end(&mut part)
                        .await?;
                    Ok(Some((part.into(), object)))
                };
                stream::try_unfold(object, next).take(count).boxed()
            }
            None => {
                let next = move |number| {
                    let store = store.clone();
                    async move { Ok(rows::get_part(&store, stored.copy, number).await?.into()) }
                };
                stream::iter(0..count as i32).then(next).boxed()
            }
        };
        let open = move |(number, part): (usize, Result<Bytes, ArtifactError>)| {
            Ok(self
                .store
                .vault
                .open(&encryption_context(&stored, number), part?.into())?
                .into())
        };
        Ok(parts.enumerate().map(open).boxed())
    }

    /// Returns the bucket and the path of a copy, or `None` if its content is in PostgreSQL.
    fn bucket_location(
        &self,
        stored: &StoredArtifact,
    ) -> Result<Option<(&AmazonS3, Path)>, ArtifactError> {
        if !stored.in_bucket {
            return Ok(None);
        }
        let (bucket, prefix) = self
            .config
            .bucket
            .as_deref()
            .ok_or(ArtifactError::NoBucket)?;
        Ok(Some((
            bucket,
            Path::from(format!(
                "{prefix}/{}/{}.{}",
                stored.tenant_id, stored.id, stored.copy
            )),
        )))
    }
}

fn encryption_context(stored: &StoredArtifact, part: usize) -> Vec<u8> {
    format!("artifact {} {} {part}", stored.tenant_id, stored.id).into()
}
