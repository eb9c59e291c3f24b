//! Masks whatever must not be recorded or shown in a tool's output, before anything is stored.

use std::borrow::Cow;

use toolbus_core::lifecycle::Ending;
use toolbus_core::redaction::masking::{self, Secrets};
use toolbus_infra::postgres::StoredCall;

use crate::sandbox::{Lent, Ran, Scrubber};

pub(crate) struct Masks<'a> {
    call: &'a StoredCall,
    lent: &'a [Lent],
    credentials: Secrets,
}

impl<'a> Masks<'a> {
    pub(crate) fn new(call: &'a StoredCall, lent: &'a [Lent]) -> Self {
        Self { call, lent, credentials: lent.iter().flat_map(|each| each.credential.spellings()).collect() }
    }

    /// Masks text that people other than the caller read.
    pub(crate) fn fully(&self, text: &str) -> String {
        masking::clean(&self.call.mask()(&self.credentials.hide(text))).into_owned()
    }

    /// Masks text that only the caller reads.
    pub(crate) fn for_caller<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let hidden = self.credentials.hide(text);
        if self.call.masks_results { masking::clean(&hidden).into_owned().into() } else { hidden }
    }

    /// Masks a run's outcome and files. A result keeps the caller's own sensitive values, since only the caller gets it.
    pub(crate) fn apply(&self, mut ran: Ran) -> Ran {
        let Some(outcome) = ran.ending.outcome_mut() else { return ran };
        if self.call.masks_results || !self.lent.is_empty() || !self.call.sensitive.is_empty() {
            tokio::task::block_in_place(|| {
                if let Some(mut scrubber) = Scrubber::of(self.lent) {
                    masking::outcome(outcome, &|text| self.credentials.hide(text));
                    for file in &mut ran.files {
                        let content = scrubber.whole(&file.content);
                        let is_renamed = masking::text(&mut file.name, &|text| self.credentials.hide(text));
                        outcome.execution_metadata.masked |= is_renamed || content != file.content;
                        file.content = content;
                    }
                }
                // Sensitive values are masked after credentials. Otherwise a caller could break a credential up by declaring a part of it sensitive.
                masking::trouble(outcome, &self.call.mask());
                if self.call.masks_results {
                    masking::outcome(outcome, &masking::clean);
                }
            });
        }
        // Personal data stays in the log for the caller, and is masked when anybody else reads it.
        outcome.is_log_masked |=
            outcome.log.as_mut().is_some_and(|log| masking::text(log, &|text| masking::keys(text).into()));
        ran
    }

    /// Masks the names and previews of artifacts, which exist only once those are stored.
    pub(crate) fn apply_to_references(&self, mut ending: Ending) -> Ending {
        if let (Ending::Succeeded(outcome), true) = (&mut ending, self.call.masks_results) {
            masking::references(outcome, &masking::clean);
        }
        ending
    }
}
