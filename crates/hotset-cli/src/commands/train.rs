use std::{num::NonZeroUsize, path::PathBuf};

use bytesize::ByteSize;

#[derive(clap::Args)]
pub struct Args {
    /// A folder of text files, or one file
    corpus: PathBuf,
    /// The GGUF file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The most that the weights may take [default: half of L3]
    #[arg(long, value_name = "SIZE")]
    fit: Option<ByteSize>,
    /// Steps of 8,192 tokens [default: ten passes over the corpus, or 40 tokens a parameter if that is less]
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroUsize>,
    /// Decides the first weights and the order of the text
    #[arg(short, long, default_value = "0")]
    seed: u64,
    /// Carry on from where the same command was last saved
    #[arg(long)]
    resume: bool,
}

#[cfg(not(feature = "train"))]
pub fn run(_: Args, _: bool) -> anyhow::Result<()> {
    anyhow::bail!("this build cannot train; install it again with `--features train`")
}

#[cfg(feature = "train")]
pub use with_feature::run;

#[cfg(feature = "train")]
mod with_feature {
    use anyhow::{Context, Result};
    use hotset::{
        hardware::Machine,
        train::{Point, Settings, Trainer},
    };
    use serde_json::json;
    use textplots::{Chart, Plot, Shape};

    use super::Args;
    use crate::output::{note, progress_bar, show, size};

    pub fn run(args: Args, json: bool) -> Result<()> {
        let half_of_l3 = || {
            Machine::detect()
                .groups
                .iter()
                .map(|group| group.l3_bytes / 2)
                .max()
                .filter(|bytes| *bytes > 0)
        };
        let budget = args
            .fit
            .map(|size| size.0)
            .or_else(half_of_l3)
            .context("this machine has no L3 of known size; give --fit")?;
        let mut settings = Settings::new(budget as usize);
        (settings.steps, settings.seed, settings.resume) =
            (args.steps.map(usize::from), args.seed, args.resume);
        let mut trainer = Trainer::new(&args.corpus, &args.output, &settings)?;
        describe(&trainer);

        let (bar, mut shown) = (progress_bar().with_message("training"), trainer.curve().len());
        bar.set_length(trainer.progress().1 as u64);
        bar.set_position(trainer.progress().0 as u64);
        bar.reset_eta();
        while trainer.step()? {
            bar.inc(1);
            for Point { step, training, validation } in &trainer.curve()[shown..] {
                bar.suspend(|| {
                    note!("step {step}: loss {training:.3}, validation loss {validation:.3}")
                });
            }
            shown = trainer.curve().len();
        }
        bar.finish_and_clear();

        let (summary, bytes) = (trainer.finish()?, args.output.metadata()?.len());
        draw(trainer.curve());
        note!(
            "wrote {} ({}): {:.3} bits a byte on the held-out text",
            args.output.display(),
            size(bytes),
            summary.bits_per_byte
        );
        if json {
            let curve = trainer
                .curve()
                .iter()
                .map(|point| json!([point.step, point.training, point.validation]));
            show!(
                "{}",
                json!({
                    "path": args.output.to_string_lossy(), "bytes": bytes, "parameters": trainer.parameters(),
                    "validation_loss": summary.loss, "bits_per_byte": summary.bits_per_byte, "curve": curve.collect::<Vec<_>>(),
                })
            )?;
        }
        Ok(())
    }

    fn describe(trainer: &Trainer) {
        let (corpus, (done, steps)) = (trainer.corpus(), trainer.progress());
        let [training, held_out] = [&corpus.training, &corpus.held_out]
            .map(|all| size(all.iter().map(|text| text.len() as u64).sum()));
        note!(
            "{:.1}M parameters; {training} of text, and {held_out} held out; {} of {steps} steps to go",
            trainer.parameters() as f64 / 1e6,
            steps - done
        );
        for (count, fault) in [
            (corpus.binary_files, "left out, as they are not text"),
            (corpus.damaged_files, "read without their bytes that are not UTF-8"),
        ] {
            if count > 0 {
                note!("files {fault}: {count}");
            }
        }
    }

    fn draw(curve: &[Point]) {
        let points: Vec<_> =
            curve.iter().map(|point| (point.step as f32, point.validation)).collect();
        if let [_, .., (last, _)] = points[..] {
            let (mut chart, line) = (Chart::new(120, 48, 0.0, last), Shape::Lines(&points));
            let chart = chart.lineplot(&line);
            chart.axis();
            chart.figures();
            note!("validation loss by step:\n{chart}");
        }
    }
}
