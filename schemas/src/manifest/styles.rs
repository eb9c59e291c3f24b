//! How an API tool writes lists and objects where there is only text: the `run.styles` of a
//! manifest.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::words;

/// The style of each field that has one, by where the field is sent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Styles {
    /// By the NAME of a `${parameters.NAME}` in `url`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub path: BTreeMap<String, Style>,
    /// `*` stands for every field that is not named.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub query: BTreeMap<String, Style>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, Style>,
    /// For a form or a multipart body. `*` stands for every field that is not named.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub body: BTreeMap<String, Style>,
    /// The media type of each part of a multipart body that needs a particular one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub part_types: BTreeMap<String, String>,
}

words! {
    /// The examples are for a field `f` that is `[1, 2]`, or `{"a": 1, "b": 2}`.
    Style {
        /// `f=1&f=2`, or `f[a]=1&f[b]=2`.
        Repeat = "repeat",
        /// `f[0]=1&f[1]=2`, or `f[a]=1&f[b]=2`.
        DeepObject = "deep_object",
        /// `f=1&f=2`, or `a=1&b=2`.
        Explode = "explode",
        /// `f=1&f=2`, or `f={"a":1,"b":2}`.
        JsonObjects = "json_objects",
        /// The whole value as JSON.
        Json = "json",
        /// `1,2`, or `a,1,b,2`.
        Comma = "comma",
        Space = "space",
        Pipe = "pipe",
        Tab = "tab",
        /// `1,2`, or `a=1,b=2`.
        Pairs = "pairs",
        /// `.1,2`, or `.a,1,b,2`.
        Label = "label",
        /// `.1.2`, or `.a=1.b=2`.
        LabelExploded = "label_exploded",
        /// `;f=1,2`, or `;f=a,1,b,2`.
        Matrix = "matrix",
        /// `;f=1;f=2`, or `;a=1;b=2`.
        MatrixExploded = "matrix_exploded",
    }
}
