//! Tells a secret in a client's settings by what it is called, or by how it looks.

use std::path::Path;

use toolbus_schemas::masking::{self, SHORTEST_SECRET};
use url::Url;

const WORDS: [&str; 8] = ["key", "pass", "pwd", "pat", "dsn", "auth", "authorization", "webhook"];
/// Also in camel case, or run together.
const PARTS: [&str; 5] = ["apikey", "token", "secret", "password", "credential"];
/// Of a path's segment that is a token.
const TOKEN_LETTERS: usize = 20;

pub(super) fn is_secret(name: &str, value: &str) -> bool {
    let is_path =
        value.starts_with('/') && Path::new(value).parent().is_some_and(|folder| folder != "/" && folder.exists());
    // As in a connection string, a query or some JSON.
    let labels = value
        .match_indices(['=', ':'])
        .filter_map(|(end, _)| value[..end].trim_end_matches('"').rsplit(['"', ';', '?', '&', ' ', '/']).next());
    let is_telling_url = Url::parse(value)
        .is_ok_and(|url| url.password().is_some() || url.username().len() >= TOKEN_LETTERS || has_token_in_path(&url));
    value.len() >= SHORTEST_SECRET
        && (is_called_so(name) && !is_path
            || labels.into_iter().any(is_called_so)
            || is_telling_url
            || value.contains("Bearer ")
            || masking::keys(value) != value)
}

fn is_called_so(name: &str) -> bool {
    let name = name.to_lowercase();
    name.split(['_', '-']).any(|word| WORDS.contains(&word)) || PARTS.iter().any(|part| name.contains(part))
}

pub(super) fn has_token_in_path(url: &Url) -> bool {
    let is_token = |run: &str| {
        run.len() >= TOKEN_LETTERS && run.contains(|c: char| c.is_ascii_digit()) && run.contains(char::is_uppercase)
    };
    url.path().split(|letter: char| !letter.is_ascii_alphanumeric()).any(is_token)
}

#[cfg(test)]
mod tests {
    use super::is_secret;

    #[test]
    fn the_usual_forms_are_found() {
        for (name, value) in [
            ("DB_PWD", "open sesame"),
            ("AWS_SECRET_ACCESS_KEY", "/abcdefgh/ijk"),
            ("CONN", "Server=x;User Id=a;Password=b;"),
            ("config", r#"{"exaApiKey":"abc"}"#),
            ("", "https://a.example/?v=1&api_key=abc"),
            ("", "postgres://a:b@db.example/c"),
            ("", "https://a.example/s/Abcdefghij0123456789x/mcp"),
        ] {
            assert!(is_secret(name, value), "{name} {value}");
        }
        for (name, value) in [
            ("KEYBOARD", "a long layout"),
            ("KEY_FILE", "/tmp/key.pem"),
            ("AUTH", "no"),
            ("", "https://a.example:8080/mcp?v=1"),
        ] {
            assert!(!is_secret(name, value), "{name} {value}");
        }
    }
}
