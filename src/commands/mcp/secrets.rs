//! Decides whether a value in a client's settings is a secret or an ordinary setting, from its name
//! and its form.

use std::path::Path;

use toolbus_core::redaction::masking;
use url::Url;

const PASSWORD_WORDS: [&str; 8] = [
    "pw",
    "pwd",
    "pass",
    "passwd",
    "password",
    "passphrase",
    "pin",
    "secret",
];
const SECRET_WORDS: [&str; 11] = [
    "key",
    "keys",
    "pat",
    "dsn",
    "auth",
    "authorization",
    "bearer",
    "jwt",
    "cookie",
    "creds",
    "salt",
];
/// These are matched anywhere in a name, to cover camel case and words that are run together.
const SECRET_SUBSTRINGS: [&str; 7] = [
    "apikey",
    "accesskey",
    "privatekey",
    "token",
    "secret",
    "passw",
    "credential",
];
/// A name that ends in one of these words describes a secret, and its value is not the secret
/// itself: `AUTH_MODE`, `KEY_FILE`.
const NON_SECRET_SUFFIXES: &str = "\
    algorithm dir directory domain email endpoint file format header host id level method mode \
    model name path prefix provider region scheme scope scopes strategy tokenizer type uri url \
    user username version";
/// A random-looking run of characters counts as a token from this length on.
const MIN_TOKEN_LENGTH: usize = 20;

pub(super) fn is_secret(name: &str, value: &str) -> bool {
    let name = name.to_lowercase();
    let last_word = name.rsplit(['_', '-', '.']).next().unwrap_or_default();
    if value.is_empty()
        || ["true", "false", "yes", "no", "on", "off"].contains(&value.to_lowercase().as_str())
    {
        return false;
    }
    // A number such as `MAX_TOKENS=4096` is a count. The only secret that can be a short number is
    // a password.
    if value.parse::<f64>().is_ok() && value.len() <= MIN_TOKEN_LENGTH {
        return PASSWORD_WORDS.contains(&last_word) || last_word.ends_with("password");
    }
    let is_path = value.starts_with('/')
        && Path::new(value)
            .parent()
            .is_some_and(|folder| folder != "/" && folder.exists());
    let has_non_secret_suffix =
        NON_SECRET_SUFFIXES.split(' ').any(|word| word == last_word) && !name.contains("session");
    // Find the names inside the value, as in a connection string, a query string or JSON.
    let mut labels = value.match_indices(['=', ':']).filter_map(|(end, _)| {
        value[..end]
            .trim_end_matches('"')
            .rsplit(['"', ';', '?', '&', ' ', '/'])
            .next()
    });
    let is_secret_url = Url::parse(value).is_ok_and(|url| {
        let is_webhook = name.contains("webhook");
        is_webhook
            || url.password().is_some()
            || url.username().len() >= MIN_TOKEN_LENGTH
            || has_token_in_path(&url)
    });
    (!is_path && !has_non_secret_suffix && (has_secret_name(&name) || looks_random(value)))
        || labels.any(has_secret_name)
        || is_secret_url
        || value.contains("Bearer ")
        || masking::mask_api_keys(value) != value
}

fn has_secret_name(name: &str) -> bool {
    let name = name.to_lowercase();
    name.split(['_', '-', '.'])
        .any(|word| SECRET_WORDS.contains(&word) || PASSWORD_WORDS.contains(&word))
        || SECRET_SUBSTRINGS.iter().any(|part| name.contains(part))
}

/// Returns whether the value is one long run of mixed-case letters and digits, or of hexadecimal
/// digits.
fn looks_random(value: &str) -> bool {
    let run = value.trim_end_matches('=');
    let has = |is_kind: fn(&u8) -> bool| run.bytes().any(|byte| is_kind(&byte));
    let is_mixed =
        has(u8::is_ascii_digit) && has(u8::is_ascii_uppercase) && has(u8::is_ascii_lowercase);
    let is_hexadecimal = run.len() >= 32 && run.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_hexadecimal
        || (is_mixed
            && run.len() >= MIN_TOKEN_LENGTH
            && run.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

pub(super) fn has_token_in_path(url: &Url) -> bool {
    let is_token = |run: &str| {
        run.len() >= MIN_TOKEN_LENGTH
            && run.contains(|c: char| c.is_ascii_digit())
            && run.contains(char::is_uppercase)
    };
    url.path()
        .split(|letter: char| !letter.is_ascii_alphanumeric())
        .any(is_token)
}

#[cfg(test)]
mod tests {
    use super::is_secret;

    #[test]
    fn the_usual_forms_are_found() {
        for (name, value) in [
            ("DB_PWD", "open sesame"),
            ("DB_PW", "abc"),
            ("PGPASSWORD", "20240229"),
            ("SLACK_WEBHOOK_URL", "https://a.example/in"),
            ("ANYTHING", "q7Lm2Xv9Rt4Kp8Zw3Nc6Bd"),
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
            ("MAX_TOKENS", "4096"),
            ("TOKEN_LIFETIME_MS", "86400000"),
            ("AUTH_MODE", "interactive"),
            ("TOKEN_URL", "https://a.example/oauth/token"),
            ("PAGE_ID", "0123456789abcdef0123456789abcdef"),
            ("", "https://a.example:8080/mcp?v=1"),
        ] {
            assert!(!is_secret(name, value), "{name} {value}");
        }
    }
}
