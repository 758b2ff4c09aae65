use anyhow::Result;
use bytesize::ByteSize;
use hotset_server::{Config, Server};
use serde_json::json;

use crate::{
    load::ModelArgs,
    output::{note, show},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The address to listen on; any but loopback needs an API key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value = "8080")]
    port: u16,
    /// What clients must send as a bearer token
    #[arg(long, value_name = "KEY", env = "HOTSET_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// What to call the model in answers [default: the end of MODEL]
    #[arg(long)]
    name: Option<String>,
    /// The most sequences that run or wait; past that, requests get 429
    #[arg(long, value_name = "N", default_value = "256", value_parser = clap::value_parser!(u16).range(1..))]
    max_queue: u16,
    /// Bounds all KV caches together [default: 2GiB, or one whole context if that is more]
    #[arg(long, value_name = "SIZE")]
    kv_memory: Option<ByteSize>,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let mut config = Config::new(args.name.unwrap_or_else(|| args.model.name.public()));
    (config.api_key, config.max_queue) = (args.api_key, args.max_queue);
    let server = Server::bind(&args.host, args.port, config)?;
    let model = args
        .model
        .open(args.model.options().kv_memory(args.kv_memory.map(|size| size.0 as usize)))?;
    let url = format!("http://{}", server.address()?);
    Ok(server.run(model, || {
        note!("listening on {url}");
        if json {
            drop(show!("{}", json!({"url": url})));
        }
    })?)
}
