//! The flags that switch a tenant's or a project's optional features.

use toolbus_schemas::api::{Feature, FeatureChanges, Update};

#[derive(clap::Args)]
pub struct FeatureArgs {
    /// Switch on: semantic_search, learning, recommendations, result_cache or code
    #[arg(long, value_name = "FEATURE", value_delimiter = ',')]
    on: Vec<Feature>,
    /// Switch off
    #[arg(long, value_name = "FEATURE", value_delimiter = ',')]
    off: Vec<Feature>,
    /// Leave to the tenant, or to the default, which is on for all but code
    #[arg(long, value_name = "FEATURE", value_delimiter = ',')]
    unset: Vec<Feature>,
}

impl FeatureArgs {
    pub fn changes(&self) -> Update<FeatureChanges> {
        let mut changes = FeatureChanges::new();
        changes.extend(self.unset.iter().map(|feature| (*feature, None)));
        changes.extend(self.on.iter().map(|feature| (*feature, Some(true))));
        changes.extend(self.off.iter().map(|feature| (*feature, Some(false))));
        (!changes.is_empty()).then_some(Some(changes))
    }
}
