"""No command replaces a file that it did not write, or one that it reads."""

import shutil

import pytest

from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write, fitted
from retina_plugin.outputs import Outputs, recorded


def write(path, text):
    with atomic_write(path) as file:
        file.write(text.encode())


def command(folder, text, names=('a.json', 'drawn/b.jpg'), name='predict', **options):
    with Outputs(folder, name, names, **options):
        for each in names:
            write(folder / each, text)


def texts(folder):
    return sorted(path.read_text() for path in folder.rglob('[!.]*') if path.is_file())


def test_a_second_run_replaces_the_first(tmp_path, capsys):
    command(tmp_path, 'first')
    command(tmp_path, 'second', names=['a.json'])
    command(tmp_path, 'third')
    assert texts(tmp_path) == ['third', 'third']
    assert not capsys.readouterr().err


def test_a_strangers_file_is_refused_before_anything_changes(tmp_path):
    command(tmp_path, 'first', names=['a.json'])
    write(tmp_path / 'drawn/b.jpg', 'mine')
    with pytest.raises(UserError, match='b.jpg is in the way'):
        command(tmp_path, 'second')
    assert texts(tmp_path) == ['first', 'mine']


def test_one_command_does_not_replace_anothers_file(tmp_path):
    command(tmp_path, 'trained', name='train')
    with pytest.raises(UserError, match='`retina import` did not write it'):
        command(tmp_path, 'imported', name='import')


def test_an_output_that_was_edited_is_kept(tmp_path, capsys):
    command(tmp_path, 'first')
    write(tmp_path / 'drawn/b.jpg', 'retouched')
    command(tmp_path, 'second')
    [kept] = tmp_path.glob('earlier_*/drawn/b.jpg')
    assert texts(tmp_path) == ['retouched', 'second', 'second']
    assert str(kept.parents[1]) in capsys.readouterr().err


def test_what_a_killed_run_left_does_not_stop_the_next(tmp_path):
    Outputs(tmp_path, 'predict', ['a.json']).__enter__()
    write(tmp_path / 'a.json', 'killed')
    command(tmp_path, 'second')
    assert (tmp_path / 'a.json').read_text() == 'second'


@pytest.mark.parametrize('names', [['drawn/b.jpg'], ['drawn/']])
def test_an_input_is_refused_under_any_name(tmp_path, names):
    command(tmp_path / 'out', 'first')
    (tmp_path / 'link').symlink_to(tmp_path / 'out/drawn')
    with pytest.raises(UserError, match='b.jpg is an input'):
        command(tmp_path / 'out', 'second', names, inputs=[tmp_path / 'link/b.jpg'])
    assert texts(tmp_path / 'out') == ['first', 'first']


def staged(folder, text, names):
    for name in names:
        write(folder / '.job' / name, text)
    Outputs(folder, 'predict').move_in(folder / '.job', {name: name for name in names})


def test_files_named_during_the_work(tmp_path):
    write(tmp_path / 'crops/0.jpg', 'mine')
    for text in ('first', 'second'):
        staged(tmp_path, text, ['crops/0.jpg'])
    assert texts(tmp_path) == ['mine', 'second']


def test_stale_files_go_unless_they_were_edited_or_added(tmp_path, capsys):
    command(tmp_path, 'first', ['a.json', 'crops/cat/0.jpg', 'crops/dog/0.jpg', 'crops/dog/1.jpg'])
    write(tmp_path / 'crops/dog/1.jpg', 'retouched')
    write(tmp_path / 'crops/notes.txt', 'mine')
    staged(tmp_path, 'second', ['crops/dog/0.jpg'])
    assert texts(tmp_path) == ['mine', 'retouched', 'second']
    assert not (tmp_path / 'crops/cat').exists()
    assert 'dog/1.jpg and 1 more' in capsys.readouterr().err
    assert set(recorded(tmp_path, 'predict')) == {'crops/dog/0.jpg', 'crops/dog/1.jpg'}


def test_a_named_file_that_is_not_written_again_goes_unless_it_was_edited(tmp_path, capsys):
    command(tmp_path, 'first', names := ['a.json', 'b.png', 'c.png'])
    write(tmp_path / 'c.png', 'retouched')
    for _ in range(2):
        with Outputs(tmp_path, 'predict', names):
            write(tmp_path / 'a.json', 'second')
        assert sorted(path.name for path in tmp_path.glob('[!.]*')) == ['a.json', 'c.png']
        assert 'c.png' in capsys.readouterr().err


def test_a_file_that_the_user_named_outlasts_a_run_under_another_name(tmp_path):
    command(tmp_path, 'float', ['a.onnx'])
    command(tmp_path, 'int8', ['b.onnx'])
    assert texts(tmp_path) == ['float', 'int8']


def test_an_interrupted_run_changes_nothing(tmp_path):
    command(tmp_path, 'first')
    write(tmp_path / 'drawn/b.jpg', 'retouched')
    before, names = texts(tmp_path), ['a.json', 'drawn/b.jpg', 'new.csv']
    with pytest.raises(KeyboardInterrupt), Outputs(tmp_path, 'predict', names):
        for name in names:
            write(tmp_path / name, 'second')
        raise KeyboardInterrupt
    assert texts(tmp_path) == before and not list(tmp_path.glob('earlier_*'))
    command(tmp_path, 'third')
    assert texts(tmp_path) == ['retouched', 'third', 'third']


def test_moving_in_goes_on_after_a_failure(tmp_path, monkeypatch):
    staged(tmp_path, 'first', ['a.json', 'b.json', 'stale.json'])
    move = shutil.move

    def refuse_b(source, target):
        if target.name == 'b.json':
            raise PermissionError('It is open')
        return move(source, target)

    with monkeypatch.context() as patch, pytest.raises(UserError, match='Close any program'):
        patch.setattr(shutil, 'move', refuse_b)
        staged(tmp_path, 'second', ['a.json', 'b.json'])
    files = {'a.json': 'a.json', 'b.json': 'b.json'}
    Outputs(tmp_path, 'predict').move_in(tmp_path / '.job', files)
    assert texts(tmp_path) == ['second', 'second'] and recorded(tmp_path, 'predict').keys() == {
        *files
    }


def test_a_file_where_a_subfolder_goes_is_refused_before_the_work(tmp_path):
    write(tmp_path / 'crops', 'mine')
    with pytest.raises(UserError, match='crops is in the way'):
        Outputs(tmp_path, 'predict', ['crops/']).check()


@pytest.mark.parametrize('stem', ['a' * 254, 'é' * 127, '鳥' * 82, '🐟' * 63])
def test_the_longest_names_can_be_written_and_added_to(tmp_path, stem):
    names = [stem + 'a', stem + 'b', *(fitted(f'in/{stem}{end}', '_12.jpg') for end in 'ab')]
    command(tmp_path, 'first', names)
    assert len(texts(tmp_path)) == 4 and names[3].startswith(f'in/{stem[:50]}')


def test_a_run_that_wrote_nothing_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), Outputs(tmp_path / 'out', 'predict', ['a.json']):
        raise KeyError
    assert not list(tmp_path.iterdir())
