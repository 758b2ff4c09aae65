use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::{
    load::ModelArgs,
    output::{note, show, size},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The GGUF file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    args.model.options().export(&args.model.model, &args.output)?;
    let bytes = args.output.metadata()?.len();
    note!("wrote {} ({})", args.output.display(), size(bytes));
    if json {
        show!("{}", json!({"path": args.output.to_string_lossy(), "bytes": bytes}))?;
    }
    Ok(())
}
