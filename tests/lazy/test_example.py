from ..test_stack_examples import run


def test_the_two_layer_network_learns_the_digits():
    output = run("two_layer_network.py", "--explain")
    assert output.count("cross_entropy(") == 1
    assert float(output.split("test accuracy ")[1].split()[0]) > 0.96
