//! Refuses a query with an unknown field where ignoring it would do harm. A misspelt `version`
//! would remove every version of a tool, and a misspelt `project_id` would escape the project's
//! rules.

use axum::http::{Method, Uri};
use toolbus_schemas::api::endpoints::Route;
use toolbus_schemas::request::is_misspelling;
use toolbus_schemas::{CallError, Code, excerpt};

/// A deletion takes no unknown field, nor does a change that acts on every version unless its query
/// names one. Other routes ignore an unknown field unless it resembles one of their own.
pub(crate) fn check(route: &Route, uri: &Uri) -> Result<(), CallError> {
    let Some(query) = uri.query() else {
        return Ok(());
    };
    let known = Vec::from_iter(
        (route.query_fields)()
            .iter()
            .map(|field| field.name.as_str()),
    );
    let is_strict = route.method == Method::DELETE
        || (route.audit_action.is_some() && known.contains(&"version"));
    for (typed, _) in
        url::form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| !known.contains(&&**name))
    {
        let is_meant =
            |name: &&&str| is_misspelling(&typed, name) || name.strip_suffix("_id") == Some(&typed);
        if let Some(meant) = known.iter().find(is_meant) {
            let problem = format!("is probably what {typed:?} in the query means: use this name");
            return Err(CallError::for_field(Code::MALFORMED, meant, problem));
        }
        if is_strict {
            let takes = if known.is_empty() {
                "none".to_owned()
            } else {
                known.join(", ")
            };
            let problem = format!("is no field of this route's query, which takes: {takes}");
            return Err(CallError::for_field(
                Code::MALFORMED,
                &excerpt(&typed, 80),
                problem,
            ));
        }
    }
    Ok(())
}
