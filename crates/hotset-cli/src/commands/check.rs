use anyhow::{Result, ensure};
use serde_json::json;

use crate::{input::TextArgs, load::ModelArgs, output::show};

/// Long enough that chance moves its perplexity by far less than the gate allows.
const SAMPLE: &str = include_str!("check.txt");

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    text: TextArgs,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let text = args.text.read()?;
    let model = args.model.open(args.model.options().full_head(true))?;
    let mut tokens = model.encode(text.as_deref().unwrap_or(SAMPLE))?;
    if text.is_none() {
        tokens.truncate(model.info().plan.context);
    }
    let (accuracy, gates) = model.check(tokens)?;
    let (kl, top1, delta, passed) =
        (accuracy.kl(), accuracy.top1(), accuracy.perplexity_delta(), accuracy.passes(gates));
    if json {
        show!(
            "{}",
            json!({"kl": kl, "top1": top1, "perplexity_delta": delta, "passed": passed, "positions": accuracy.positions})
        )?;
    } else {
        show!("mean KL     {kl:>9.6}  (at most {})", gates.kl)?;
        show!("top-1       {:>8.2}%  (at least {}%)", 100.0 * top1, 100.0 * gates.top1)?;
        show!(
            "perplexity  {:>+8.2}%  (within {}%)",
            100.0 * delta,
            100.0 * gates.perplexity_delta
        )?;
        show!("{} on {} positions", if passed { "passed" } else { "failed" }, accuracy.positions)?;
    }
    ensure!(passed, "the engine is past a gate on this text; a float --dtype rounds less");
    Ok(())
}
