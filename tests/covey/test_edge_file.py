import pytest
from support.roads import road_text

from covey.edge_file import MOST_BYTES, read_edges
from covey.errors import InputError
from covey.job_file import load_job

EDGES = [("a", "b", 0.5), ("b", "ç", 2.0)]
LIST = "a,b,0.5\nç,b,2\n"


def read(tmp_path, text, names=None, encoding="utf-8"):
    (tmp_path / "edges.csv").write_bytes(text.encode(encoding))
    if names:
        (tmp_path / "names.csv").write_text(names)
    return read_edges(tmp_path / "edges.csv", names and tmp_path / "names.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        LIST,
        "from,to,weight\n" + LIST,
        "Pumpe 1,Pumpe 2,Gewicht\r\n" + LIST.replace("\n", "\r\n") + "\r\n,,\r\n",
        'sep=;\n"a";"b";"0,5"\n"ç";"b";2',
        "# exported\na\tb\t0.5\nb\ta\t0.1\nç\tb\t2\na\ta\t1\na\tç\t0\n",
        "Plant 4\n\nWeight,note,To,From\n0.5,,b,a\n2,new,ç,b\nTotal,,,\n",
        "ID,ç,b,a\na,0,0.5,NaN\nb,2,0,0.5\nç,0,2,0\n",
        "a b 0.5\nç  b 2\n",
        ",a,b,ç\na,1,0.5,0\nb,0.5,1,2\nç,0,2,1\n",
        "id,a,b,ç\na,,0.5\nb,,,2\nç\n",
        "a,b,ç\n0,0.5,0\n0.5,0,2\n0,2,0\n",
    ],
)
def test_a_list_or_a_matrix_reads_alike_however_it_was_saved(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding=encoding) == EDGES


@pytest.mark.parametrize("header", ["", "from,to\n", "source,target\n", "sensor_1,sensor_2\n"])
def test_an_edge_with_no_weight_has_1_and_an_id_may_be_a_number(tmp_path, header):
    assert read(tmp_path, header + "07,8\n8,9\n") == [("07", "8", 1), ("8", "9", 1)]


@pytest.mark.parametrize("names", ["a,b,ç\n1,2,3\n", "time,a,b,ç\n0,1,2,3\n", "a\nb\nç\n"])
def test_another_file_may_name_a_bare_matrixs_devices(tmp_path, names):
    assert read(tmp_path, "1,0.5,0\n0.5,1,2\n0,2,1\n", names) == EDGES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no edge"),
        ("a,a\n", "has no edge"),
        ("a,b\nc\n", "no edge"),
        ("a,b,1\nb,c,-1\n", 'has the weight "-1"'),
        ("a,b,1\nb,c,nan\n", 'has the weight "nan"'),
        ("from,to,distance\na,b,900\n", "a closer device needs a larger weight"),
        ("1,0,0,1\n" * 4, "nor a matrix that names"),
        ("a,b,c,d\n1,0,0,1\n", "nor a matrix that names"),
        (",a,b,c\na,0,1,0\n", "1 rows for 3 devices"),
        ("1,2,3,4\n2,1,0,0\n3,0,1,0\n4,0,0,1\n", "nor a matrix that names"),
        ("a,b,1\nb,c\n", 'has the weight ""'),
        (",a,a\na,0,1\na,1,0\n", "names a device twice"),
        pytest.param("a,b\n" * (MOST_BYTES // 4 + 1), "over 16 MiB", id="large"),
    ],
)
def test_a_file_that_gives_no_sound_graph_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_a_job_finds_its_edges_beside_it_and_carries_them(tmp_path):
    (tmp_path / "edges.csv").write_text(LIST)
    text = road_text().partition("links")[0] + 'edges = "edges.csv"\n'
    (tmp_path / "job.toml").write_text(text)

    job = load_job(tmp_path / "job.toml")

    assert [*job.graph.links] == EDGES and job.train.method == "graph"
