//! Recognises the media types that an API description names.

/// Returns the type and subtype in lower case, without parameters such as `charset`.
pub(super) fn without_parameters(media_type: &str) -> String {
    media_type
        .split(';')
        .next()
        .unwrap_or_default()
        .trim()
        .to_lowercase()
}

/// Whether the media type holds a single JSON value, which `application/x-ndjson` does not.
pub(super) fn is_json(media_type: &str) -> bool {
    let essence = without_parameters(media_type);
    essence.ends_with("/json")
        || essence.ends_with("+json")
        || essence.starts_with("application/x-amz-json")
}
