//! Brings a call's input files to its sandbox, and stores the files that come out.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use futures::TryStreamExt;
use tokio::io::AsyncWriteExt;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::artifacts::{ArtifactError, ArtifactOrigin, ArtifactReader, ResultFile};
use toolbus_schemas::artifact::{self, Artifact};
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, Json, Outcome};

use super::AttemptInput;
use crate::Worker;
use crate::sandbox::{RunOutput, TempFolder};

/// How long to retry while the artifact store is unavailable. PostgreSQL's outages do not count,
/// since nothing can be recorded then.
const STORE_RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const STORE_RETRY_DELAY: Duration = Duration::from_millis(500);
pub(crate) const BINARY_MEDIA_TYPE: &str = "application/octet-stream";

/// Downloads a call's input files. Returns their folder, and the parameters with the files' paths
/// filled in.
pub(crate) async fn fetch_inputs(
    worker: &Worker,
    AttemptInput {
        execution, call, ..
    }: &AttemptInput<'_>,
) -> Result<(TempFolder, Json), CallError> {
    let folder = worker.sandbox.new_folder()?;
    let mut paths = HashMap::new();
    for input in &call.inputs {
        let path = with_retries(worker, || {
            download(
                worker,
                ArtifactReader::caller_of(execution, call),
                input,
                &folder,
            )
        })
        .await??;
        paths.insert(&input.file_name, path.to_string_lossy().into_owned());
    }
    let with_paths = async {
        let mut parameters = call
            .parameters
            .tree()
            .map_err(|error| CallError::for_field(Code::TOO_LARGE, "parameters", error))?;
        let path = |input: &artifact::ArtifactInput| paths[&input.file_name].as_str().into();
        artifact::substitute_inputs(&mut parameters, &call.inputs, path);
        Ok::<_, CallError>(parameters.to_json())
    };
    let size = JsonSize::of(call.parameters.as_str());
    let parameters = worker
        .infra
        .budget
        .with_parse_memory(&execution.tenant_id, size, with_paths)
        .await?;
    Ok((folder, parameters))
}

/// Returns the file's path. The outer error is worth retrying, and the inner one is not.
async fn download(
    worker: &Worker,
    reader: ArtifactReader<'_>,
    input: &artifact::ArtifactInput,
    folder: &TempFolder,
) -> Result<Result<PathBuf, CallError>, ArtifactError> {
    let artifacts = &worker.infra.artifacts;
    let Some(stored) = artifacts
        .find(reader, &input.id)
        .await?
        .filter(|stored| stored.is_usable)
    else {
        return Ok(Err(artifact::not_found(&input.id)));
    };
    let mut path = folder.0.join(&input.file_name);
    if path.extension().is_none() {
        path.set_extension(extension_for(&stored.media_type).unwrap_or_default());
    }
    let mut parts = std::pin::pin!(artifacts.read(stored));
    let mut written = tokio::fs::File::create(&path).await;
    while let Ok(file) = &mut written
        && let Some(part) = parts.try_next().await?
    {
        if let Err(error) = async { file.write_all(&part).await.and(file.flush().await) }.await {
            written = Err(error);
        }
    }
    Ok(written
        .and_then(|_| TempFolder::make_world_readable(&path))
        .map(|()| path)
        .map_err(TempFolder::write_error))
}

/// Chooses the extension of a file that came without a name, since many programs go by it.
fn extension_for(media_type: &str) -> Option<&'static str> {
    let essence = media_type.split(';').next()?.trim();
    match mime_guess::get_mime_extensions_str(essence)? {
        [only] => Some(only),
        _ if essence == "text/plain" => Some("txt"),
        several => {
            let subtype = essence.split_once('/')?.1;
            several.iter().copied().find(|each| *each == subtype)
        }
    }
}

/// Stores a successful call's files, and also its result if that is over the inline limit or is not
/// text.
pub(crate) async fn store_outputs(
    worker: &Worker,
    AttemptInput {
        execution, call, ..
    }: &AttemptInput<'_>,
    RunOutput { ending, mut files }: RunOutput,
) -> AttemptEnd {
    let AttemptEnd::Succeeded(mut outcome) = ending else {
        return ending;
    };
    let binary_result = files.pop_if(|_| outcome.result.is_none());
    let stored = async {
        for file in files {
            let media_type = mime_guess::from_path(&file.name)
                .first_raw()
                .unwrap_or(BINARY_MEDIA_TYPE);
            outcome.artifacts.push(
                put(
                    worker,
                    ArtifactOrigin::File(execution, call),
                    (file.name, media_type),
                    file.content,
                )
                .await?,
            );
        }
        let origin = ArtifactOrigin::Result(execution, call);
        if let Some(file) = binary_result {
            outcome.set_result_artifact(
                put(worker, origin, (file.name, BINARY_MEDIA_TYPE), file.content).await?,
            );
        } else if let Some(result) = outcome.take_large_result() {
            let ResultFile {
                name,
                media_type,
                content,
            } = ResultFile::from_result(&result);
            outcome.set_result_artifact(
                put(worker, origin, (name.to_owned(), media_type), content).await?,
            );
        }
        Ok::<_, CallError>(())
    };
    match stored.await {
        Ok(()) => AttemptEnd::Succeeded(outcome),
        Err(mut error) => {
            error.message = match error.code {
                Code::OVER_STORAGE_QUOTA => {
                    format!(
                        "the tool succeeded, but its files or its large result were not stored: {}",
                        error.message
                    )
                }
                _ => "the tool succeeded, but the artifact store did not take its files".to_owned(),
            };
            // A full quota is not the tool's fault, and another attempt would hit it again.
            let kind = if error.code == Code::OVER_STORAGE_QUOTA {
                AttemptEnd::FailedByCaller
            } else {
                AttemptEnd::FailedByTool
            };
            kind(Outcome {
                result: None,
                error: Some(error),
                artifacts: Vec::new(),
                ..outcome
            })
        }
    }
}

pub(crate) async fn put(
    worker: &Worker,
    origin: ArtifactOrigin<'_>,
    (name, media_type): (String, &str),
    content: Vec<u8>,
) -> Result<Artifact, CallError> {
    let content = Bytes::from(content);
    let stored = with_retries(worker, || {
        worker
            .infra
            .artifacts
            .put(origin, media_type, content.clone())
    })
    .await?;
    Ok(Artifact {
        name: Some(name),
        ..stored
    })
}

/// Reads a whole artifact. Returns its media type and its content.
pub(crate) async fn read(
    worker: &Worker,
    input: &AttemptInput<'_>,
    id: &str,
) -> Result<(String, Vec<u8>), CallError> {
    let read = || {
        worker
            .infra
            .artifacts
            .read_whole(ArtifactReader::caller_of(input.execution, input.call), id)
    };
    let found = if artifact::is_id(id) {
        with_retries(worker, read).await?
    } else {
        None
    };
    found.ok_or_else(|| artifact::not_found(id))
}

pub(super) async fn with_retries<T, F>(
    worker: &Worker,
    mut operation: impl FnMut() -> F,
) -> Result<T, CallError>
where
    F: Future<Output = Result<T, ArtifactError>>,
{
    let store = &worker.infra.store;
    let mut since = Instant::now();
    loop {
        match operation().await {
            Ok(done) => return Ok(done),
            Err(error)
                if since.elapsed() > STORE_RETRY_TIMEOUT
                    || matches!(error, ArtifactError::NoBucket | ArtifactError::OverQuota(_)) =>
            {
                return Err(error.into());
            }
            Err(_) => tokio::time::sleep(STORE_RETRY_DELAY).await,
        }
        if !store.is_up() {
            store.until_up().await;
            since = Instant::now();
        }
    }
}
