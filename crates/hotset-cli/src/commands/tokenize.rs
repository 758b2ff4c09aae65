use anyhow::Result;
use serde_json::json;

use crate::{
    input::TextArgs,
    load::{Name, with_progress},
    output::show,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    name: Name,
    #[command(flatten)]
    text: TextArgs,
    /// Add no BOS or EOS
    #[arg(long)]
    no_special: bool,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let text = args.text.open()?.whole()?;
    let tokens =
        with_progress().tokenizer(args.name.location())?.encode(&text, !args.no_special)?;
    if json {
        return Ok(show!("{}", json!({"tokens": tokens}))?);
    }
    Ok(show!("{}", tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(" "))?)
}
