//! The coordinator's settings for search and the graph.

use toolbus_cli_support::options::parse_base_url;
use toolbus_coordinator::EmbeddingSource;
use toolbus_coordinator::Neo4jAddress;
use toolbus_infra::BadSetting;
use toolbus_packages::Cache;

/// The value of `--embedding-model` that turns embeddings off.
const NO_MODEL: &str = "none";

#[derive(clap::Args)]
#[command(next_help_heading = "Search")]
pub struct DiscoveryArgs {
    /// A BERT model: its name on the hub, its folder, or `none` to search by words alone
    #[arg(
        long,
        env = "TOOLBUS_EMBEDDING_MODEL",
        default_value = "sentence-transformers/all-MiniLM-L6-v2"
    )]
    embedding_model: String,
    /// The hub that a named model is fetched from
    #[arg(
        long,
        env = "HF_ENDPOINT",
        hide_env_values = true,
        default_value = "https://huggingface.co",
        value_parser = parse_base_url
    )]
    hub_url: String,
    /// Embed with this Ollama, and not in the process
    #[arg(long, env = "OLLAMA_URL", hide_env_values = true)]
    ollama_url: Option<String>,
    #[arg(long, env = "TOOLBUS_OLLAMA_MODEL", default_value = "nomic-embed-text")]
    ollama_model: String,
    /// Keep the usage graph here too, as bolt://USER:PASSWORD@HOST:7687/DATABASE
    #[arg(long, env = "NEO4J_URL", hide_env_values = true)]
    neo4j_url: Option<String>,
}

/// An empty URL counts as unset, since that is how Docker Compose passes on a variable that is not
/// set.
impl DiscoveryArgs {
    pub fn embedding(&self) -> Result<Option<EmbeddingSource>, BadSetting> {
        if let Some(url) = self.ollama_url.as_deref().filter(|url| !url.is_empty()) {
            let bad = |_| BadSetting {
                variable: "OLLAMA_URL",
                problem: "must look like http://HOST:11434".to_owned(),
            };
            return Ok(Some(EmbeddingSource::Ollama {
                url: parse_base_url(url).map_err(bad)?,
                model: self.ollama_model.clone(),
            }));
        }
        let model = self.embedding_model.clone();
        let cache = Cache::per_user().path().join("models");
        Ok((model != NO_MODEL).then(|| EmbeddingSource::Local {
            model,
            hub_url: self.hub_url.clone(),
            cache,
        }))
    }

    pub fn neo4j(&self) -> Result<Option<Neo4jAddress>, BadSetting> {
        self.neo4j_url
            .as_deref()
            .filter(|url| !url.is_empty())
            .map(Neo4jAddress::new)
            .transpose()
    }
}
