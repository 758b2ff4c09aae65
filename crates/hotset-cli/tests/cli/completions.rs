use std::path::Path;

use crate::{Outcome, hotset};

#[test]
fn each_shell_gets_a_script_that_knows_the_options() {
    let here = Path::new(".");
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = hotset(here, &format!("completions {shell}")).given(b"").stdout;
        let script = String::from_utf8(script).unwrap();
        assert!(script.contains("generate") && script.contains("head-dtype"), "{shell}");
        assert_eq!(hotset(here, &format!("completions {shell} --json")).json()["script"], script);
    }
    hotset(here, "completions csh").fails(2, &["bash", "zsh"]);
}
