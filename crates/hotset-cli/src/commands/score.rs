use std::{
    io::{self, BufWriter, IsTerminal, Write},
    sync::mpsc,
    time::Instant,
};

use anyhow::{Result, bail};
use hotset::{Model, Score};
use indicatif::{ProgressDrawTarget, ProgressStyle};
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
        let text = text.whole()?;
        let score = crate::waiting::with_progress(&model, || model.score(text))?;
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

/// Gives each line a result or an error, and returns how many tokens there were.
fn score_lines(model: &Model, mut text: Text, out: &mut impl Write, json: bool) -> Result<usize> {
    let progress = text.progress.clone();
    // The results are progress enough where they go to the same terminal.
    if !io::stdout().is_terminal() {
        let bar = if progress.length() > Some(0) {
            "{wide_bar} {percent}%, {eta} left"
        } else {
            "{spinner} {bytes}"
        };
        progress.set_style(ProgressStyle::with_template(bar)?);
        progress.set_draw_target(ProgressDrawTarget::stderr());
    }
    // Lines are read ahead of their scores, so what was wrong with each waits here.
    let ((faults, fault_of_line), mut read) = (mpsc::channel(), Ok(()));
    let lines = std::iter::from_fn(|| {
        let line = text.line().map_err(|error| read = Err(error)).ok()??;
        let (line, fault) =
            line.map_or_else(|error| (String::new(), Some(error)), |line| (line, None));
        faults.send(fault).ok().map(|()| line)
    });

    let (mut tokens, mut failed, mut first_failure) = (0, 0, None);
    for (number, (score, fault)) in (1usize..).zip(model.score_all(lines).zip(fault_of_line)) {
        match fault.map_or(score.map_err(Into::into), Err) {
            Ok(score) => {
                tokens += score.tokens.len();
                write_score(out, &score, json)?;
            }
            Err(error) => {
                let shown = if json {
                    json!({"error": error.to_string()}).to_string()
                } else {
                    format!("error\t{error}")
                };
                writeln!(out, "{shown}")?;
                (failed, first_failure) = (failed + 1, first_failure.or(Some((number, error))));
            }
        }
    }
    out.flush()?;
    progress.finish_and_clear();
    read?;
    match first_failure {
        Some((number, error)) => bail!("line {number}: {error} (lines without a score: {failed})"),
        None => Ok(tokens),
    }
}

fn write_score(out: &mut impl Write, score: &Score, json: bool) -> io::Result<()> {
    let Score { tokens, logprobs, .. } = score;
    match score.perplexity() {
        perplexity if json => writeln!(
            out,
            "{}",
            json!({"tokens": tokens, "logprobs": logprobs, "perplexity": perplexity})
        ),
        Some(perplexity) => {
            let total = score.logprob();
            writeln!(out, "perplexity {perplexity:.4}\tlogprob {total:.4}\ttokens {}", tokens.len())
        }
        None => writeln!(out, "perplexity -\tlogprob -\ttokens {}", tokens.len()),
    }
}
