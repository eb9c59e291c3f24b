//! Brings a call's input files to its sandbox, and stores the files that come out.

use std::time::{Duration, Instant};

use axum::body::Bytes;
use futures::TryStreamExt;
use tokio::io::AsyncWriteExt;
use toolbus_core::lifecycle::Ending;
use toolbus_infra::artifacts::{ArtifactError, Origin, Reader, ResultFile};
use toolbus_schemas::artifact::{self, Artifact};
use toolbus_schemas::json::Tree;
use toolbus_schemas::size::Size;
use toolbus_schemas::{CallError, Code, Json, Outcome};

use crate::Worker;
use crate::executors::Input;
use crate::sandbox::{Folder, Ran};

/// How long to retry while the artifact store is unavailable. PostgreSQL's outages do not count, since nothing can be recorded then.
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(500);
pub(crate) const BINARY: &str = "application/octet-stream";

/// Downloads a call's input files. Returns their folder, and the parameters with the files' paths filled in.
pub(crate) async fn fetch(
    worker: &Worker,
    Input { execution, call, .. }: &Input<'_>,
) -> Result<(Folder, Json), CallError> {
    let folder = worker.sandbox.new_folder()?;
    for input in &call.inputs {
        patiently(worker, || download(worker, Reader::maker_of(execution, call), input, &folder)).await??;
    }
    let with_paths = async {
        let mut parameters =
            call.parameters.tree().map_err(|error| CallError::at(Code::TOO_LARGE, "parameters", error))?;
        let path =
            |input: &artifact::Input| Tree::String(folder.0.join(&input.file_name).to_string_lossy().into_owned());
        artifact::put_inputs(&mut parameters, &call.inputs, path);
        Ok::<_, CallError>(parameters.to_json())
    };
    let size = Size::of(call.parameters.as_str());
    let parameters = worker.backplane.budget.parse(&execution.tenant_id, size, with_paths).await?;
    Ok((folder, parameters))
}

/// The outer error is worth retrying, and the inner one is not.
async fn download(
    worker: &Worker,
    reader: Reader<'_>,
    input: &artifact::Input,
    folder: &Folder,
) -> Result<Result<(), CallError>, ArtifactError> {
    let (artifacts, path) = (&worker.backplane.artifacts, folder.0.join(&input.file_name));
    let Some(stored) = artifacts.find(reader, &input.id).await?.filter(|stored| stored.is_usable) else {
        return Ok(Err(artifact::not_found(&input.id)));
    };
    let (mut parts, mut written) = (std::pin::pin!(artifacts.read(stored)), tokio::fs::File::create(&path).await);
    while let Ok(file) = &mut written
        && let Some(part) = parts.try_next().await?
    {
        if let Err(error) = async { file.write_all(&part).await.and(file.flush().await) }.await {
            written = Err(error);
        }
    }
    Ok(written.and_then(|_| Folder::open_up(&path)).map_err(Folder::unwritable))
}

/// Stores a successful call's files, and also its result if that is over the inline limit or is not text.
pub(crate) async fn keep(
    worker: &Worker,
    Input { execution, call, .. }: &Input<'_>,
    Ran { ending, mut files }: Ran,
) -> Ending {
    let Ending::Succeeded(mut outcome) = ending else { return ending };
    let binary_result = files.pop_if(|_| outcome.result.is_none());
    let stored = async {
        for file in files {
            let media_type = mime_guess::from_path(&file.name).first_raw().unwrap_or(BINARY);
            outcome
                .artifacts
                .push(put(worker, Origin::File(execution, call), (file.name, media_type), file.content).await?);
        }
        let origin = Origin::Result(execution, call);
        if let Some(file) = binary_result {
            outcome.refer_to_result(put(worker, origin, (file.name, BINARY), file.content).await?);
        } else if let Some(result) = outcome.take_large_result() {
            let ResultFile { name, media_type, content } = ResultFile::of(&result);
            outcome.refer_to_result(put(worker, origin, (name.to_owned(), media_type), content).await?);
        }
        Ok::<_, CallError>(())
    };
    match stored.await {
        Ok(()) => Ending::Succeeded(outcome),
        Err(mut error) => {
            error.message = match error.code {
                Code::OVER_STORAGE_QUOTA => {
                    format!("the tool succeeded, but its files or its large result were not stored: {}", error.message)
                }
                _ => "the tool succeeded, but the artifact store did not take its files".to_owned(),
            };
            // A full quota is not the tool's fault, and another attempt would hit it again.
            let kind = if error.code == Code::OVER_STORAGE_QUOTA { Ending::Rejected } else { Ending::Faulted };
            kind(Outcome { result: None, error: Some(error), artifacts: Vec::new(), ..outcome })
        }
    }
}

pub(crate) async fn put(
    worker: &Worker,
    origin: Origin<'_>,
    (name, media_type): (String, &str),
    content: Vec<u8>,
) -> Result<Artifact, CallError> {
    let content = Bytes::from(content);
    let stored = patiently(worker, || worker.backplane.artifacts.put(origin, media_type, content.clone())).await?;
    Ok(Artifact { name: Some(name), ..stored })
}

/// Reads a whole artifact. Returns its media type and its content.
pub(crate) async fn read(worker: &Worker, input: &Input<'_>, id: &str) -> Result<(String, Vec<u8>), CallError> {
    let read = || worker.backplane.artifacts.content(Reader::maker_of(input.execution, input.call), id);
    let found = if artifact::is_id(id) { patiently(worker, read).await? } else { None };
    found.ok_or_else(|| artifact::not_found(id))
}

async fn patiently<T, F>(worker: &Worker, mut operation: impl FnMut() -> F) -> Result<T, CallError>
where
    F: Future<Output = Result<T, ArtifactError>>,
{
    let (store, mut since) = (&worker.backplane.store, Instant::now());
    loop {
        match operation().await {
            Ok(done) => return Ok(done),
            Err(error)
                if since.elapsed() > PATIENCE
                    || matches!(error, ArtifactError::NoBucket | ArtifactError::OverQuota(_)) =>
            {
                return Err(error.into());
            }
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
        if !store.is_up() {
            store.until_up().await;
            since = Instant::now();
        }
    }
}
