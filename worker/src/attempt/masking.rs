//! Masks whatever must not be recorded or shown in a tool's output, before anything is stored.

use std::borrow::Cow;

use toolbus_core::lifecycle::AttemptEnd;
use toolbus_core::redaction::masking::{self, Secrets};
use toolbus_infra::postgres::StoredCall;

use crate::sandbox::{CallCredential, RunOutput, Scrubber};

pub(crate) struct OutputMasker<'a> {
    call: &'a StoredCall,
    credentials: &'a [CallCredential],
    secrets: Secrets,
}

impl<'a> OutputMasker<'a> {
    pub(crate) fn new(call: &'a StoredCall, credentials: &'a [CallCredential]) -> Self {
        Self {
            call,
            credentials,
            secrets: credentials
                .iter()
                .flat_map(|each| each.credential.masked_spellings())
                .collect(),
        }
    }

    /// Masks text that people other than the caller read.
    pub(crate) fn mask_for_observers(&self, text: &str) -> String {
        masking::sanitize(&self.call.mask()(&self.secrets.hide(text))).into_owned()
    }

    /// Masks text that only the caller reads.
    pub(crate) fn mask_for_caller<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let hidden = self.secrets.hide(text);
        if self.call.masks_results {
            masking::sanitize(&hidden).into_owned().into()
        } else {
            hidden
        }
    }

    /// Masks a run's outcome and files. A result keeps the caller's own sensitive values, since
    /// only the caller gets it.
    pub(crate) fn apply(&self, mut output: RunOutput) -> RunOutput {
        let Some(outcome) = output.ending.outcome_mut() else {
            return output;
        };
        if self.call.masks_results
            || !self.credentials.is_empty()
            || !self.call.sensitive.is_empty()
        {
            tokio::task::block_in_place(|| {
                if let Some(mut scrubber) = Scrubber::for_credentials(self.credentials) {
                    masking::mask_outcome(outcome, &|text| self.secrets.hide(text));
                    for file in &mut output.files {
                        let content = scrubber.scrub_all(&file.content);
                        let is_renamed =
                            masking::mask_text(&mut file.name, &|text| self.secrets.hide(text));
                        outcome.execution_metadata.masked |= is_renamed || content != file.content;
                        file.content = content;
                    }
                }
                // Sensitive values are masked after credentials. Otherwise a caller could break a
                // credential up by declaring a part of it sensitive.
                masking::mask_diagnostics(outcome, &self.call.mask());
                if self.call.masks_results {
                    masking::mask_outcome(outcome, &masking::sanitize);
                }
            });
        }
        // Personal data stays in the log for the caller, and is masked when anybody else reads it.
        outcome.is_log_masked |= outcome.log.as_mut().is_some_and(|log| {
            masking::mask_text(log, &|text| masking::mask_api_keys(text).into())
        });
        output
    }

    /// Masks the names and previews of artifacts, which exist only once those are stored.
    pub(crate) fn apply_to_references(&self, mut ending: AttemptEnd) -> AttemptEnd {
        if let (AttemptEnd::Succeeded(outcome), true) = (&mut ending, self.call.masks_results) {
            masking::mask_references(outcome, &masking::sanitize);
        }
        ending
    }
}
