from covey.classes import class_numbers, merged_classes


def test_a_class_takes_its_commonest_spelling():
    assert merged_classes({"Idle": 5, "idle": 2, "IDLE": 1, "run": 1}) == {"Idle": 8, "run": 1}


def test_a_model_with_two_spellings_keeps_them_apart():
    assert class_numbers(["idle", "Idle", "jam"], ["Idle", "idle"]) == [1, 0, -1]


def test_booleans_match_a_model_whose_classes_are_0_and_1():
    assert class_numbers(["True", "false"], ["0", "1"]) == [1, 0]
    assert class_numbers(["true", "1"], ["1", "True"]) == [1, 0]
