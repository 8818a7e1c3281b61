//! `maxPodsExpression`, which is CEL.

use agent_ports::NetworkLimits;
use cel::{Context, Program, Value};

/// CEL bounds neither the depth of an expression nor the cost of its loops. This and the ban on lists do.
const LONGEST: usize = 256;
/// The parser and the interpreter recurse, with large frames. Only what they touch of this is ever resident.
const STACK: usize = 32 << 20;

pub fn evaluate(expression: &str, limits: NetworkLimits) -> Result<i64, String> {
    if expression.len() > LONGEST || expression.contains(['[', '{']) {
        return Err(format!("it has a list or a map, or more than {LONGEST} characters"));
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(STACK)
            .spawn_scoped(scope, || run(expression, limits));
        thread
            .map_err(|error| error.to_string())?
            .join()
            .map_err(|_| "it cannot be evaluated")?
    })
}

fn run(expression: &str, limits: NetworkLimits) -> Result<i64, String> {
    let program = Program::compile(expression).map_err(|_| "it is not valid CEL")?;
    let mut context = Context::default();
    context.add_variable_from_value("default_enis", i64::from(limits.interfaces));
    context.add_variable_from_value("ips_per_eni", i64::from(limits.ipv4_per_interface));
    context.add_variable_from_value("max_pods", limits.most_pods());
    let pods = match program.execute(&context).map_err(|error| error.to_string())? {
        Value::Int(pods) => Some(pods),
        Value::UInt(pods) => pods.try_into().ok(),
        Value::Float(pods) => Some(pods as i64),
        Value::String(pods) => pods.parse().ok(),
        _ => None,
    };
    pods.filter(|pods| (1..=i64::from(i32::MAX)).contains(pods))
        .ok_or("its result is not a positive number".into())
}

#[test]
fn only_a_positive_number_counts() {
    let on_m5_large = |expression: &str| {
        evaluate(
            expression,
            NetworkLimits {
                interfaces: 3,
                ipv4_per_interface: 10,
            },
        )
        .ok()
    };
    assert_eq!(on_m5_large("((default_enis - 1) * (ips_per_eni - 1)) + 2"), Some(20));
    assert_eq!(on_m5_large("max_pods < 30 ? max_pods : 30"), Some(29));
    assert_eq!(on_m5_large("'30'"), Some(30));
    assert_eq!(on_m5_large("double(max_pods) * 0.5"), Some(14));
    assert_eq!(on_m5_large(&["1"; 90].join("+")), Some(90));
    assert_eq!(
        on_m5_large(&format!("{}1{}", "int(".repeat(40), ")".repeat(40))),
        Some(1)
    );
    let deep = format!("{}1{}", "(".repeat(127), ")".repeat(126));
    for bad in [
        "max_pods - 29",
        "1 / 0",
        "max_pod",
        "1 +",
        "",
        "'a'",
        "9223372036854775807 + 1",
        &deep,
    ] {
        assert_eq!(on_m5_large(bad), None, "{bad}");
    }
}
