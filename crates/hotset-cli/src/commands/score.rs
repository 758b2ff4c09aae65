use std::{
    io::{self, BufWriter, Write},
    time::Instant,
};

use anyhow::{Context, Result, bail};
use hotset::{Model, Score};
use indicatif::ProgressBar;
use serde_json::json;

use crate::{
    input::{Text, TextArgs},
    load::ModelArgs,
    output::note,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    text: TextArgs,
    /// Score each line as a document, in order
    #[arg(long)]
    lines: bool,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let text = args.text.open()?;
    let model = args.model.open(args.model.options().full_head(true))?;
    let (mut out, start) = (BufWriter::new(io::stdout().lock()), Instant::now());
    let tokens = if args.lines {
        score_lines(&model, text, &mut out, json)?
    } else {
        let score = model.score(text.whole()?)?;
        if score.logprobs.is_empty() {
            bail!("scoring needs at least two tokens, and the text has {}", score.tokens.len());
        }
        write_score(&mut out, &score, json)?;
        score.tokens.len()
    };
    out.flush()?;
    note!("{tokens} tokens at {:.0} tok/s", tokens as f64 / start.elapsed().as_secs_f64());
    Ok(())
}

/// Works through a bounded batch of lines at a time, and returns how many tokens there were.
fn score_lines(model: &Model, mut text: Text, out: &mut impl Write, json: bool) -> Result<usize> {
    const BATCH_TOKENS: usize = 8192;
    let (progress, context) = (ProgressBar::new_spinner(), model.info().plan.context);
    let (mut lines, mut total) = (0, 0);
    loop {
        let (mut batch, mut size) = (Vec::new(), 0);
        // The lines before a bad one are still scored.
        let mut read_batch = || {
            while size < BATCH_TOKENS
                && let Some(line) = text.line()?
            {
                let tokens = model.encode(&line)?;
                if tokens.len() > context {
                    bail!("{} tokens do not fit a context of {context}", tokens.len());
                }
                size += tokens.len() + 1;
                batch.push(tokens);
            }
            Ok(())
        };
        let read = read_batch();
        lines += batch.len();
        for score in model.score_all(batch)? {
            total += score.tokens.len();
            write_score(out, &score, json)?;
        }
        progress.suspend(|| out.flush())?;
        progress.set_message(format!("{lines} lines, {total} tokens"));
        if read.is_err() || size < BATCH_TOKENS {
            progress.finish_and_clear();
            return read.map(|()| total).with_context(|| format!("line {}", lines + 1));
        }
    }
}

fn write_score(out: &mut impl Write, score: &Score, json: bool) -> io::Result<()> {
    let Score { tokens, logprobs } = score;
    match score.perplexity() {
        perplexity if json => writeln!(
            out,
            "{}",
            json!({"tokens": tokens, "logprobs": logprobs, "perplexity": perplexity})
        ),
        Some(perplexity) => {
            let total: f64 = logprobs.iter().copied().map(f64::from).sum();
            writeln!(out, "perplexity {perplexity:.4}\tlogprob {total:.4}\ttokens {}", tokens.len())
        }
        None => writeln!(out, "perplexity -\tlogprob -\ttokens {}", tokens.len()),
    }
}
