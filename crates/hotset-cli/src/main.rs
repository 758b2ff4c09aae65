//! The `hotset` command.

mod commands;
mod input;
mod load;
mod output;
mod waiting;

use std::{io, process::ExitCode};

use clap::{Parser, Subcommand};
use commands::{
    bench, chat, check, completions, export, generate, hw, info, score, serve, tokenize, train,
};

/// Runs language models from the fastest memory that can hold them
#[derive(Parser)]
#[command(name = "hotset", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one line of JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Stream a continuation of a prompt
    Generate(generate::Args),
    /// Hold a conversation, through the model's chat template
    Chat(chat::Args),
    /// Give the log-probabilities and the perplexity of a text
    Score(score::Args),
    /// Give the token ids of a text, without reading weights
    Tokenize(tokenize::Args),
    /// Write a model as a GGUF file
    Export(export::Args),
    /// Show the cores, the caches and each core's budget
    Hw(hw::Args),
    /// Show a model and its plan
    Info(info::Args),
    /// Compare the engine with the f32 reference, and fail past a gate
    Check(check::Args),
    /// Measure speed: greedy, without speculation, the median of several runs
    Bench(bench::Args),
    /// Answer requests in the form of OpenAI's API
    Serve(serve::Args),
    /// Train a model that is sized to a cache
    Train(train::Args),
    /// Print a script that completes commands and options in a shell
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let Cli { command, json } = Cli::parse();
    quieten_libraries(&command);
    let result = match command {
        Command::Generate(args) => generate::run(args, json),
        Command::Chat(args) => chat::run(args, json),
        Command::Score(args) => score::run(args, json),
        Command::Tokenize(args) => tokenize::run(args, json),
        Command::Export(args) => export::run(args, json),
        Command::Hw(args) => hw::run(args, json),
        Command::Info(args) => info::run(args, json),
        Command::Check(args) => check::run(args, json),
        Command::Bench(args) => bench::run(args, json),
        Command::Serve(args) => serve::run(args, json),
        Command::Train(args) => train::run(args, json),
        Command::Completions(args) => completions::run(args, json),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    output::note!("error: {error:#}");
    ExitCode::FAILURE
}

/// Some take their settings only from the environment.
#[allow(unsafe_code)]
fn quieten_libraries(command: &Command) {
    let is_headless = std::env::var_os("XDG_RUNTIME_DIR").is_none();
    let settings = [
        // The trainer has a thread on each core, and only this stops candle from adding its own.
        ("RAYON_NUM_THREADS", matches!(command, Command::Train(_))),
        // Mesa would look for a display to sort its adapters by, and print an error.
        ("NODEVICE_SELECT", is_headless),
    ];
    for (name, _) in settings.into_iter().filter(|setting| setting.1) {
        // SAFETY: the program has started no other thread yet.
        unsafe { std::env::set_var(name, "1") };
    }
}
