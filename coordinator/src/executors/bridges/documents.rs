//! Finds and reads a call's documents, and pins what it has read.

use indexmap::IndexSet;
use toolbus_core::bridge::{get_mapping, render_parameters};
use toolbus_infra::crypto::vault::{Hash, sha256};
use toolbus_schemas::bridge::{
    Document, DocumentContext, MAX_DOCUMENT_BYTES, MAX_DOCUMENTS, Mapping, Pinning,
};
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MIB;
use toolbus_schemas::state::Purpose;
use toolbus_schemas::{CallError, Code, Json, Request, Status, excerpt};

use super::{BridgeTask, pins};
use crate::access::unavailable;
use crate::admission::{self, ProposedCall};

impl BridgeTask<'_> {
    pub(super) async fn read_documents(
        &mut self,
        wanted: DocumentContext,
    ) -> Result<Json, CallError> {
        let missing = |what| {
            CallError::new(
                Code::DOCUMENT_NOT_FOUND,
                format!("the tenant's settings have no `{what}`"),
            )
        };
        let bridge = self
            .settings
            .documents
            .as_ref()
            .ok_or_else(|| missing("documents"))?;
        if let Some(earlier) = self
            .call
            .relations
            .context
            .resume
            .as_ref()
            .and_then(|resume| resume.execution_id)
        {
            pins::inherit(&self.coordinator.infra.store, self.execution.id, earlier)
                .await
                .map_err(unavailable)?;
        }
        let mut refs: IndexSet<_> = wanted.document_refs.iter().cloned().collect();
        if let Some(query) = &wanted.query {
            let search = bridge
                .search
                .as_ref()
                .ok_or_else(|| missing("documents.search"))?;
            let found: Vec<String> =
                serde_json::from_str(&self.read(search, "query", query, 0).await?)
                    .unwrap_or_default();
            refs.extend(found);
            if refs.len() > MAX_DOCUMENTS {
                let problem = format!("finds over {MAX_DOCUMENTS} documents: make it narrower");
                return Err(CallError::for_field(
                    Code::TOO_LARGE,
                    "document_context.query",
                    problem,
                ));
            }
        }
        if bridge.server.is_some() {
            self.children.purpose = Purpose::ReadServerResource;
        }
        let get = get_mapping(bridge)?;
        let mut documents = Vec::new();
        let mut bytes = 0;
        for (number, reference) in refs.into_iter().enumerate() {
            let text = self.read(&get, "ref", &reference, number).await?;
            let document = Document {
                sha256: hex::encode(sha256(text.as_bytes())),
                reference,
                text,
            };
            if let Some(Pinning::Exactly(hashes)) = self.pinning()
                && hashes
                    .get(&document.reference)
                    .is_some_and(|hash| !hash.eq_ignore_ascii_case(&document.sha256))
            {
                let message = format!(
                    "the document `{}` no longer has the pinned text",
                    excerpt(&document.reference, 256)
                );
                return Err(CallError::new(Code::DOCUMENT_CHANGED, message)
                    .with_detail("sha256", document.sha256));
            }
            bytes += document.text.len();
            if bytes > MAX_DOCUMENT_BYTES {
                let message = format!(
                    "the documents are over {} MiB together: ask for fewer",
                    MAX_DOCUMENT_BYTES / MIB
                );
                return Err(CallError::new(Code::TOO_LARGE, message));
            }
            documents.push(document);
        }
        Json::of(&documents)
            .map_err(|error| CallError::new(Code::DOCUMENTS_UNAVAILABLE, error.to_string()))
    }

    fn pinning(&self) -> Option<&Pinning> {
        self.call
            .relations
            .context
            .documents
            .as_ref()?
            .version_pinning
            .as_ref()
    }

    /// Returns the text of a `ref`, or the refs that a `query` finds as JSON.
    async fn read(
        &mut self,
        mapping: &Mapping,
        kind: &str,
        name: &str,
        number: usize,
    ) -> Result<String, CallError> {
        let store = &self.coordinator.infra.store;
        let id = self.execution.id;
        let scope = Tree::object([(kind, name.into())]);
        let key = self.pin_key(kind, name);
        let is_pinned = self.pinning() != Some(&Pinning::Kept(false));
        if is_pinned && let Some(text) = pins::get(store, id, &key).await.map_err(unavailable)? {
            self.may_still_read(mapping, &scope)
                .await
                .map_err(|error| document_error(name, error))?;
            return Ok(text);
        }
        let found = self
            .call_mapped_tool(mapping, format!("{kind}.{number}"), &scope)
            .await?
            .map_err(|error| document_error(name, error))?;
        let text = match found {
            Tree::Null if kind == "ref" => {
                return Err(document_error(
                    name,
                    CallError::new(Code::TOOL_FAILED, "it has no text"),
                ));
            }
            _ if kind == "ref" => found.text(),
            Tree::Array(ref refs) if refs.iter().all(|each| each.as_str().is_some()) => {
                found.text()
            }
            _ => {
                let problem = "`documents.search.result` must give a list of texts";
                return Err(CallError::new(Code::DOCUMENTS_UNAVAILABLE, problem));
            }
        };
        if is_pinned {
            pins::put(store, id, &key, text).await.map_err(unavailable)
        } else {
            Ok(text)
        }
    }

    fn pin_key(&self, kind: &str, name: &str) -> Hash {
        self.coordinator.infra.vault.hash(
            "pin",
            &[
                self.execution.tenant_id.as_bytes(),
                kind.as_bytes(),
                name.as_bytes(),
            ],
        )
    }

    /// Checks that the caller's rights and the policies still allow the read. A pinned text must
    /// not outlive either.
    async fn may_still_read(&mut self, mapping: &Mapping, scope: &Tree) -> Result<(), CallError> {
        let request = Request::new(mapping.tool_id.to_string(), Json::empty_object());
        let proposal = ProposedCall {
            purpose: self.children.purpose,
            ..ProposedCall::from_request(&request, render_parameters(mapping, scope)?)
        };
        let caller = self.children.caller().await?;
        match Box::pin(admission::check(self.coordinator, &caller, proposal))
            .await
            .map_err(|refusal| refusal.error)
        {
            Err(error)
                if error.code == Code::UNAVAILABLE
                    || error.code.status() == Status::PermissionDenied =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

fn document_error(name: &str, error: CallError) -> CallError {
    let (code, what) = match error.code {
        Code::UNAVAILABLE => return error,
        code if code.status() == Status::PermissionDenied => {
            (Code::DOCUMENT_DENIED, "may not be read by this caller")
        }
        Code::TOOL_FAILED | Code::SCHEMA_VIOLATION => (Code::DOCUMENT_NOT_FOUND, "was not found"),
        _ => (Code::DOCUMENTS_UNAVAILABLE, "cannot be read now"),
    };
    CallError::new(
        code,
        format!("the document `{}` {what} ({error})", excerpt(name, 256)),
    )
    .with_detail("cause", error.code.to_string())
}
