//! The id of a tenant, as the services pass it around. The public wire types keep plain strings.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Name;

/// A tenant's [`Name`], or [`TenantId::none`].
///
/// Parse text from outside with [`str::parse`]. Deserializing and decoding from SQL check nothing:
/// they read back what toolbus wrote, which may be "no tenant".
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TenantId(pub(crate) String);

impl TenantId {
    /// No tenant: the owner of shared tools, the operator's audit chain, or the sender of a request
    /// that has not been identified. It is stored as the empty string, and sorts before every name.
    pub const fn none() -> Self {
        Self(String::new())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<Name> for TenantId {
    fn from(name: Name) -> Self {
        Self(name.as_str().to_owned())
    }
}

impl From<TenantId> for String {
    fn from(tenant_id: TenantId) -> Self {
        tenant_id.0
    }
}

impl std::str::FromStr for TenantId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<Name>().map(Self::from)
    }
}

impl std::ops::Deref for TenantId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for TenantId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_name_parses() {
        assert_eq!("acme".parse::<TenantId>().unwrap().as_str(), "acme");
        for wrong in ["", "a.b", "a b", &"a".repeat(65)] {
            assert!(wrong.parse::<TenantId>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn its_json_is_a_plain_string() {
        let cases = [
            ("acme".parse().unwrap(), r#""acme""#),
            (TenantId::none(), r#""""#),
        ];
        for (tenant_id, json) in cases {
            assert_eq!(serde_json::to_string(&tenant_id).unwrap(), json);
            assert_eq!(serde_json::from_str::<TenantId>(json).unwrap(), tenant_id);
        }
    }
}
