//! The value of an API key or a cluster token.

/// Drops the newline that a file or a Kubernetes Secret often ends in, which no client could send.
pub fn parse(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("a secret must not be blank; give it a value, or remove the setting to do without"),
        secret => Ok(secret.into()),
    }
}
