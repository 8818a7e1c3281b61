//! `agent --help`, with the commands grouped by where they are run. clap has only one heading for them.

use clap::Command;

const OFF_THE_NODE: [&str; 9] = [
    "check",
    "render",
    "explain",
    "import",
    "cluster",
    "iam-policy",
    "terraform-input",
    "completions",
    "man",
];

pub fn grouped(command: Command) -> Command {
    let styles = command.get_styles();
    let heading = styles.get_header();
    let literal = styles.get_literal();
    let mut on_a_laptop = String::new();
    let mut on_a_node = String::new();
    for subcommand in command.get_subcommands() {
        let name = subcommand.get_name();
        let about = subcommand.get_about().map(ToString::to_string).unwrap_or_default();
        let list = if OFF_THE_NODE.contains(&name) {
            &mut on_a_laptop
        } else {
            &mut on_a_node
        };
        *list += &format!("  {literal}{name:<16}{literal:#} {about}\n");
    }
    let template = format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n\
         {heading}On a laptop, or anywhere:{heading:#}\n{on_a_laptop}\n\
         {heading}On a node:{heading:#}\n{on_a_node}\n\
         {heading}Options:{heading:#}\n{{options}}{{after-help}}"
    );
    command.help_template(template)
}
