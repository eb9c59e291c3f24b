//! The bodies that change some settings. A field that is absent is kept, and one that is null is
//! cleared.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Feature, Features, ProjectSettings, TenantSettings};
use crate::api::Rollout;
use crate::bridge::{DocumentBridge, StateBridge};
use crate::manifest::RateLimit;

/// `None` keeps a setting, and `Some(None)` gives it its default.
pub type Update<T> = Option<Option<T>>;

/// Changes to feature switches. A feature that is not listed is unchanged, and one that is null
/// reverts to the tenant's setting or the default.
pub type FeatureChanges = BTreeMap<Feature, Option<bool>>;

/// A field that is absent is kept, and one that is null is cleared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct TenantChange {
    /// Every call must name a project that exists.
    #[serde(
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub require_project: Update<bool>,
    /// How long a call waits for an approver's decision.
    #[serde(
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub approval_seconds: Update<u32>,
    #[serde(
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub documents: Update<DocumentBridge>,
    #[serde(
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub state: Update<StateBridge>,
    #[serde(
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub features: Update<FeatureChanges>,
    /// The packages of `run_script` and `python_session`, in place of the usual ones.
    #[serde(
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub code_packages: Update<Vec<String>>,
}

/// A field that is absent is kept, and one that is null is cleared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ProjectChange {
    #[serde(
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub rate_limit: Update<RateLimit>,
    /// The most calls in one UTC day.
    #[serde(
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub daily_quota: Update<u32>,
    /// Works as in a manifest, for each of the project's calls.
    #[serde(
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub mask_results: Update<bool>,
    /// Adding a member sets this, and removing the last member does not clear it.
    #[serde(
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub members_only: Update<bool>,
    #[serde(
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub features: Update<FeatureChanges>,
}

/// Which callers get a version and any later one. A field that is absent is kept, and one that is
/// null is cleared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RolloutChange {
    /// The version need not be registered yet.
    pub version: Version,
    /// The percentage of callers, from 0 to 100.
    #[serde(
        default,
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub percent: Update<u8>,
    #[serde(
        default,
        deserialize_with = "even_null",
        skip_serializing_if = "Option::is_none"
    )]
    pub projects: Update<Vec<String>>,
}

fn even_null<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Update<T>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

/// Replaces every setting.
impl From<TenantSettings> for TenantChange {
    fn from(settings: TenantSettings) -> Self {
        Self {
            require_project: Some(Some(settings.require_project)),
            approval_seconds: Some(Some(settings.approval_seconds)),
            documents: Some(settings.documents),
            state: Some(settings.state),
            code_packages: Some(settings.code_packages),
            features: replace_all_features(&settings.features),
        }
    }
}

/// Replaces every setting, and `members_only` if that is given.
impl From<ProjectSettings> for ProjectChange {
    fn from(settings: ProjectSettings) -> Self {
        Self {
            rate_limit: Some(settings.rate_limit),
            daily_quota: Some(settings.daily_quota),
            mask_results: Some(Some(settings.mask_results)),
            members_only: settings.members_only.map(Some),
            features: replace_all_features(&settings.features),
        }
    }
}

impl From<Rollout> for RolloutChange {
    fn from(
        Rollout {
            version,
            percent,
            projects,
        }: Rollout,
    ) -> Self {
        Self {
            version,
            percent: Some(Some(percent)),
            projects: Some(Some(projects)),
        }
    }
}

fn replace_all_features(features: &Features) -> Update<FeatureChanges> {
    Some(Some(
        Feature::ALL
            .into_iter()
            .map(|feature| (feature, features.get(&feature).copied()))
            .collect(),
    ))
}
